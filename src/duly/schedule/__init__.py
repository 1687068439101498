"""Slots, and the RedBeat scheduler that turns them into runs."""
