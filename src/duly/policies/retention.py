"""How long ended runs stay in Redis before they move to the archive."""

from pydantic import ByteSize, Field

from duly.policies.base import Policy
from duly.policies.durations import Duration, TimeLimit

_DAY = 86_400


class Retention(Policy):
    archive: bool = True
    after: Duration = 7 * _DAY
    memory: ByteSize = ByteSize(256 * 2**20)  # of the server, above which younger runs go too
    at_least: Duration = 300  # so that callers on other hosts can collect their results
    ids: TimeLimit = 30 * _DAY  # from a run's end, for how long its caller's id or slot stays taken


class RetentionSettings(Policy):
    retention: Retention = Field(default_factory=Retention)
