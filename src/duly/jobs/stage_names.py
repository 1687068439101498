"""The stages' stored names. The stages themselves import Celery, and reading a run must not."""

VERIFY, REPORT = "duly.verify", "duly.report"
CHECK_RESULTS = "duly.checks"  # the checkpoint in which a failed `verify` leaves its results
TRIAL_MODEL = "trial_model"  # the tag of a shadow run that replays another; see trials.py
