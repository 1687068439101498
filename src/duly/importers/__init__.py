"""Reads the jobs of other schedulers, and says how each would differ in duly."""
