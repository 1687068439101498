"""Keeps secrets out of a process's own log, whichever handlers it has."""

import logging
import traceback
from contextlib import suppress
from functools import cache

from duly.secrets import redact


@cache
def redact_all() -> None:
    make = logging.getLogRecordFactory()

    def redacted(*args: object, **options: object) -> logging.LogRecord:
        record = make(*args, **options)
        with suppress(Exception):  # a message that cannot be formatted is for its handler to report
            _redact(record)
        return record

    logging.setLogRecordFactory(redacted)


def _redact(record: logging.LogRecord) -> None:
    """A record with no secret keeps its arguments, which structured handlers read."""
    if isinstance(record.exc_info, tuple) and record.exc_info[1]:
        text = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n")
        if (clean := redact(text)) != text:
            record.exc_info, record.exc_text = None, clean
    if (clean := redact(message := record.getMessage())) != message:
        record.msg, record.args = clean, ()
