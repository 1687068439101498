"""What jobs do in a scheduler."""

from duly.jobs.publisher import Publisher
from duly.jobs.watchdog import Watchdog

SERVICES = [Publisher, Watchdog]
