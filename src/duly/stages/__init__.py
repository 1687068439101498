"""The stages around a job's work: its capsule, its checks and its report."""
