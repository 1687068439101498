"""Runs: starting them, seeing what they did, and repairing them."""
