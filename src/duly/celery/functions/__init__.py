"""Flows that are functions. ledger/lua/lib/functions.lua is their other half."""
