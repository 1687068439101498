"""Sending what a run has made: once, apart from the work, and never unasked to the public."""
