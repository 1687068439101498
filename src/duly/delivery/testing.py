"""In the test kit, `deliver` sends nothing, and records what it would have sent."""

from functools import partial

from duly.delivery.dry_run import STAGES, DryRunDelivery, Sent
from duly.testing.kit import Kit, StandIns


class DeliveryKit(Kit):
    """Every kit is one. Annotate `duly_kit` with it to have `sent` and `really_sends` type-checked."""

    def __init__(self, *, url: str | None = None) -> None:
        super().__init__(url=url)
        self.sent: list[Sent] = []
        """The messages that `deliver` would have sent, in order."""
        self.really_sends = False
        """Set it to have them go to their channels instead."""

    def default_stand_ins(self) -> StandIns:
        dry_runs = {name: partial(self._dry_run, name) for name in STAGES if not self.really_sends}
        return super().default_stand_ins() | dry_runs

    def _dry_run(self, stage: str, value: object, *args: object, **kwargs: object) -> object:
        return STAGES[stage](DryRunDelivery(value, self.sent), *args, **kwargs)


KIT_MIXINS = [DeliveryKit]
