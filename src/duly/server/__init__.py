"""Runs Redis or Valkey on this host. Keep this file empty: daemon.py must load no library."""
