"""Checks the `budget` of a `flow()` when it is defined."""

from collections.abc import Mapping
from typing import Any

from duly.budgets.settings import Budget
from duly.celery.extensions import AppExtension


class Budgets(AppExtension):
    def check_flow(self, name: str, options: Mapping[str, object]) -> None:
        flow_budget(name, options)


def flow_budget(name: str, options: Mapping[str, object]) -> Budget:
    given: Any = options.get("budget", {})
    return Budget.parse(given, f"Flow {name!r}, its budget")


APP_EXTENSIONS = [Budgets()]
