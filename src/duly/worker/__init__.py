"""The processes that claim steps from the ledger, run them, and commit their outcomes.

A worker has one supervisor and a pool of executors. Executors run the steps. The supervisor runs no
user code, so it can always renew leases and enforce time limits.

Start with executor.py, which claims and commits, and execute.py, which runs one attempt.
"""
