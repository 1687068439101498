"""Budgets: the caps on what runs may spend, and reports of what they have spent."""
