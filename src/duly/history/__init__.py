"""Finished runs, in SQL: a SQLite file, or Postgres. `ledger/history.py` reads them with the open ones."""

from duly.history.rows import StoredRun
from duly.history.store import Cursor, Search, Store

__all__ = ["Cursor", "Search", "Store", "StoredRun"]
