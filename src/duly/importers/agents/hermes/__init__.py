"""Reads the scheduled jobs of Hermes Agent, and translates them."""
