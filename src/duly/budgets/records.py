"""The fields that budgets add to the ledger's records."""

from duly.ledger import RunRecord


class MeteredRun(RunRecord, total=False):
    counted: bool  # among the day's runs that spent anything
    capped: bool  # a cap has refused one of its calls
    refused: bool  # a provider has refused one
