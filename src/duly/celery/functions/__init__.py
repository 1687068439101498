"""Flows that are functions. ledger/lua/lib/functions.lua is their other half.

A function is one node, which an executor claims for a turn whenever it has new results. turns.py
gives it those that it has not seen, in their recorded order, and the turn ends with the calls that it
has made. Each call becomes an ordinary graph with a digest (calls.py), which a replay must match
(mismatches.py). Between turns it waits in a thread (worker/live_functions.py), and an executor that
lacks that thread replays it. loop.py is the event loop of an async function.
"""
