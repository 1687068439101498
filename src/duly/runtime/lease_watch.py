"""How long a worker has gone without renewing its leases, by its own clock."""

from duly.ledger.work import long_lease

_MARGIN = 5  # seconds


class LeaseWatch:
    """Counts the supervisor's turns from a renewal, and says when guarded steps must be stopped."""

    def __init__(self) -> None:
        self._seconds = self._slowest = self._latest = 0.0
        self._tries = 0

    def refused(self, seconds: float) -> None:
        """Note that the ledger could not be reached, in a try that took this long."""
        self._tries, self._latest = self._tries + 1, seconds
        # The first may have spanned a sleep of the whole system, which the second will show.
        if self._tries > 1:
            self._slowest = max(self._slowest, seconds)

    def passed(self, seconds: float) -> None:
        """Note the end of a turn, with any try that it had."""
        self._seconds, self._latest = self._seconds + seconds, 0

    @property
    def is_too_long(self) -> bool:
        """A try can outlast its timeout, as a name look-up does in a partition. So leave time for one."""
        return (
            self._tries > 1
            and self._seconds + self._latest + self._slowest > long_lease() - _MARGIN
        )
