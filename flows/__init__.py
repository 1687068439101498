"""This workspace's flows."""
