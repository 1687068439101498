"""Sending what a run has made: once, apart from the work, and never unasked to the public."""

from duly.delivery.canvas import deliver, job_nodes
from duly.delivery.checks import check_delivery

__all__ = ["check_delivery", "deliver", "job_nodes"]
