"""Gives each job an owner, and adds a channel that appends to a file."""
