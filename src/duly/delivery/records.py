"""The fields that delivery adds to the ledger's records."""

from duly.ledger import RunRecord, StepRecord


class DeliveringRun(RunRecord, total=False):
    delivery: dict[str, str]  # the latest progress on each channel, as JSON


class DeliveryStep(StepRecord, total=False):
    sends: dict[str, str]  # its own progress, likewise
    sends_of: int  # the generation that this progress is of
    in_digest: dict[str, bool]  # the channels to which another step has sent its message
