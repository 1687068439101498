"""Fetches an OAuth token that a stored value refers to, in a process that has not yet asked for it."""

import re
from contextlib import suppress

from duly.errors import UsageError
from duly.oauth.steps import Login


def learn_token(secret: str) -> None:
    if found := re.fullmatch(r"the (?:access|refresh) token of (.+)", secret):
        with suppress(UsageError):  # it is not set up here, and the caller's error says so
            Login(found[1]).latest()


SECRET_LOADERS = [learn_token]
