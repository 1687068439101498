"""How long the links last that answer an alert."""

from typing import Annotated

from pydantic import BeforeValidator

from duly.config.durations import TimeLimit
from duly.config.settings import Settings
from duly.delivery.settings import APPROVAL_TIMEOUT


def _on_or_off(given: object) -> object:
    return (APPROVAL_TIMEOUT if given else None) if isinstance(given, bool) else given


class ChatSettings(Settings):
    approval_links: Annotated[TimeLimit | None, BeforeValidator(_on_or_off)] = APPROVAL_TIMEOUT
    """How long the link in an alert can answer it. With `false`, even those sent are void.
    Alerts that a `digest` joins have no link."""


SETTINGS = [ChatSettings]
