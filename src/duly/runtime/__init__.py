"""Claim, execute, commit and sweep.

A worker has one supervisor and several executors, all of them processes. Executors claim steps from the
ledger and run them. The supervisor runs no user code, so it can always renew leases and enforce limits.
"""
