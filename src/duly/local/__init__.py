"""duly on one machine: `up`, `run`, `init`, `demo`, `doctor` and service units.

`duly up` forks its worker, beat and web processes, so that they share their libraries. It never
imports the user's code itself, and asks a short-lived child what that code needs.
"""
