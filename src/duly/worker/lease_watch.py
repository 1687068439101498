"""How long a worker has gone without renewing its leases, by its own clock."""

from duly.ledger.work import long_lease

_MARGIN = 5  # seconds


class LeaseWatch:
    """Says when exclusive steps must be killed, because another worker may soon claim them.

    The supervisor makes a new one at each renewal, and adds each pass of its loop to it.
    """

    def __init__(self) -> None:
        self._seconds = self._slowest = self._latest = 0.0
        self._tries = 0

    def refused(self, seconds: float) -> None:
        """Note that the ledger could not be reached, in a try that took this long."""
        self._tries, self._latest = self._tries + 1, seconds
        # The first failure is ignored: the host may have been suspended in the middle of it.
        if self._tries > 1:
            self._slowest = max(self._slowest, seconds)

    def passed(self, seconds: float) -> None:
        """Note how long a pass of the supervisor's loop took, including any failed try."""
        self._seconds, self._latest = self._seconds + seconds, 0

    @property
    def is_too_long(self) -> bool:
        """Leaves time for one more try, which can outlast its timeout if DNS is cut off too."""
        return (
            self._tries > 1
            and self._seconds + self._latest + self._slowest > long_lease() - _MARGIN
        )
