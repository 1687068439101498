"""Costs, health, backups and clearing up."""
