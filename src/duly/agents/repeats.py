"""Notices a model that goes round in circles, each turn of which is paid for."""

import json
from typing import Any

from duly.agents.errors import ModelRefused
from duly.secrets import storable

_WARN_AT, _STOP_AT = 2, 5  # calls in a row that only repeat earlier ones, and their results
_MOST_ALIKE = 20  # calls in a row with the same arguments, whatever their results


class Repeats:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._stale = self._alike = 0
        self._last: tuple[str, str] | None = None

    def note(self, tool: str, arguments: dict[str, Any], result: str) -> str | None:
        """Return a warning for the model, if one is due. Raise once it has ignored them."""
        written = json.dumps(arguments, sort_keys=True, default=str)
        call = hash((tool, written, result))
        self._stale = self._stale + 1 if call in self._seen else 0
        self._seen.add(call)
        self._alike, self._last = (
            self._alike + 1 if (tool, written) == self._last else 1,
            (tool, written),
        )
        if self._alike >= _MOST_ALIKE:
            raise ModelRefused(
                f"The model was stopped: it called {tool}({storable(written, 200)}) {_MOST_ALIKE} "
                "times in a row. If that is a poll, put the loop inside the tool."
            )
        if self._stale >= _STOP_AT:
            raise ModelRefused(
                f"The model was stopped: {_STOP_AT} tool calls in a row only repeated earlier ones, "
                f"with the same results. The last was {tool}({storable(written, 200)}). Make the "
                "prompt say what to do when that does not help."
            )
        if self._stale >= _WARN_AT:
            return (
                "You have made this call before, with the same result. Do something else, or "
                f"answer now. After {_STOP_AT - self._stale} more such calls you will be stopped."
            )
        return None
