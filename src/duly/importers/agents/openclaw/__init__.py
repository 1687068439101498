"""Reads OpenClaw's scheduled jobs, and translates them."""
