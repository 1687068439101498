"""duly on one machine: `up`, `run`, `init`, `demo`, `doctor` and service units."""
