"""What a step can change in its whole process, and putting that back for the next step.

The checks run after every step, so they use the quickest calls there are, some of them private.
"""

import _locale
import _signal  # type: ignore[import-not-found]
import decimal
import locale
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from typing import Any

_NAMES = ("HUP", "INT", "QUIT", "USR1", "USR2", "PIPE", "ALRM", "TERM", "CHLD", "VTALRM", "PROF")
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _NAMES]
_Logging = tuple[list[logging.Handler], bool]  # a logger's handlers, and whether it propagates


def own_scopes() -> AbstractContextManager[Any] | None:
    """Give a step its own copies of what lives in context variables. It needs a context of its own.

    Return Sentry's scope for the step to run in, if Sentry is loaded.
    """
    decimal.setcontext(decimal.getcontext().copy())
    scope = getattr(sys.modules.get("sentry_sdk"), "isolation_scope", None)
    return scope() if scope else None


class ProcessState:
    """The state of the process as it is now. `on_change` hears of a change before it is made."""

    def __init__(self, packages: Collection[str], on_change: Callable[[str], None] | None = None):
        self._packages, self._on_change = packages, on_change
        self._folder = os.getcwd()
        os.umask(umask := os.umask(0o077))
        self._umask, self._mask = umask, _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        self._handlers = list(map(_signal.getsignal, _SIGNALS))
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._settings = _locale.setlocale(locale.LC_ALL), socket.getdefaulttimeout()
        self._loggers = {logger: _logging_of(logger) for logger in _all_loggers()}
        self._levels = logging.root.level, logging.root.manager.disable
        self._modules, self._handler_count = set(sys.modules), _handler_count()
        self._variables: dict[bytes, bytes | None] = {}  # those that were changed, as they were
        self._restoring = False
        for name in ("putenv", "unsetenv"):  # which os.environ calls
            setattr(os, name, self._noting_variable(getattr(os, name)))
        if on_change:
            os.chdir = self._noting_folder(os.chdir)

    def restore(self) -> str | None:
        """Put everything back. Return one thing that had been changed, if any had."""
        changed = None
        if self._variables:
            changed = self._restore_variables()
        if _folder() != self._folder:
            changed, self._restoring = "its folder", True
            with suppress(OSError):  # it is gone, and steps that need it will say so
                os.chdir(self._folder)
            self._restoring = False
        if os.umask(self._umask) != self._umask:
            changed = "its umask"
        if _signal.setitimer(_signal.ITIMER_REAL, 0)[0]:
            changed = "its alarm"
        if (handlers := list(map(_signal.getsignal, _SIGNALS))) != self._handlers:
            changed = "a signal handler"
            for number, now, before in zip(_SIGNALS, handlers, self._handlers, strict=True):
                if now != before and before is not None:
                    _signal.signal(number, before)
        if _signal.pthread_sigmask(_signal.SIG_SETMASK, self._mask) != self._mask:
            changed = "its blocked signals"
        if (sys.stdin, sys.stdout, sys.stderr) != self._streams:
            changed = "a standard stream"
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            sys.stdin, sys.stdout, sys.stderr = self._streams
        if (_locale.setlocale(locale.LC_ALL), socket.getdefaulttimeout()) != self._settings:
            changed = "its locale or socket timeout"
            locale.setlocale(locale.LC_ALL, self._settings[0])
            socket.setdefaulttimeout(self._settings[1])
        root = logging.root
        if (
            _handler_count() != self._handler_count
            or root.handlers != self._loggers[root][0]
            or (root.level, root.manager.disable) != self._levels
        ):
            changed = self._restore_logging() or changed
        return changed

    def _restore_variables(self) -> str:
        self._restoring = True
        while self._variables:
            name, value = self._variables.popitem()
            if value is None:
                os.environb.pop(name, None)
                os.unsetenv(name)
            else:
                os.environb[name] = value
        self._restoring = False
        time.tzset()
        return "its environment"

    def _restore_logging(self) -> str | None:
        changed = None
        for logger in _all_loggers():
            now, before = _logging_of(logger), self._loggers.get(logger, ([], True))
            package = logger.name.partition(".")[0]
            # A library sets itself up once, as it is first imported.
            is_new = package in sys.modules and package not in {*self._modules, *self._packages}
            only_mutes = all(isinstance(x, logging.NullHandler) for x in now[0]) and not before[0]
            if is_new or only_mutes:
                self._loggers[logger] = now
            elif now != before:
                changed, (logger.handlers[:], logger.propagate) = "a logging handler", before
        if (logging.root.level, logging.root.manager.disable) != self._levels:
            logging.root.setLevel(self._levels[0])
            logging.disable(self._levels[1])
        self._modules, self._handler_count = set(sys.modules), _handler_count()
        return changed

    def _noting_variable(self, change: Callable[..., None]) -> Callable[..., None]:
        def noting(name: str | bytes, *value: str | bytes) -> None:
            before = os.environb.get(key := os.fsencode(name))
            if before != next(map(os.fsencode, value), None) and not self._is_setup():
                if self._on_change:
                    self._on_change("its environment")
                self._variables.setdefault(key, before)
            change(name, *value)

        return noting

    def _noting_folder(self, change: Callable[..., None]) -> Callable[..., None]:
        def noting(path: Any) -> None:
            moves = isinstance(path, int) or os.path.realpath(path) != self._folder
            if moves and self._on_change and not self._is_setup():
                self._on_change("its folder")
            change(path)

        return noting

    def _is_setup(self) -> bool:
        """What an import sets lasts as its module does, and an edit of `.env` is for every step."""
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__") not in (
            "importlib._bootstrap",
            "duly.workspace",
        ):
            frame = frame.f_back
        return self._restoring or frame is not None


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def _all_loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in known if isinstance(logger, logging.Logger))]


def _logging_of(logger: logging.Logger) -> _Logging:
    return list(logger.handlers), logger.propagate


def _handler_count() -> int:
    return len(logging._handlerList)  # type: ignore[attr-defined]
