"""Detects and undoes what a step changes in its whole process, such as the working directory.

The checks run after every step, so they use the fastest calls there are, some of them private.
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
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import FrameType

_NAMES = ("HUP", "INT", "QUIT", "USR1", "USR2", "PIPE", "ALRM", "TERM", "CHLD", "VTALRM", "PROF")
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _NAMES]


def isolate_context() -> AbstractContextManager[object] | None:
    """Copy the mutable objects that context variables hold. Call it in a step's own `Context`.

    Return a new Sentry scope for the step to run in, if Sentry is loaded.
    """
    decimal.setcontext(decimal.getcontext().copy())
    scope = getattr(sys.modules.get("sentry_sdk"), "isolation_scope", None)
    return scope() if scope else None


class ProcessState:
    """A snapshot of the process. `on_change` is called before a variable or the folder changes."""

    def __init__(self, on_change: Callable[[str], None] | None = None) -> None:
        self._on_change, self._restoring = on_change, False
        self.keep()
        for name in ("putenv", "unsetenv"):  # which os.environ calls
            setattr(os, name, self._track_variables(getattr(os, name)))
        logging.Logger.addHandler = self._track_handlers(logging.Logger.addHandler)  # type: ignore[method-assign]
        if on_change:
            os.chdir = self._track_chdir(os.chdir)

    def keep(self) -> None:
        """Take the snapshot, so that the process stays as it is now."""
        self._folder = _folder() or "/"
        os.umask(umask := os.umask(0o077))
        self._umask, self._mask = umask, _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        self._handlers = list(map(_signal.getsignal, _SIGNALS))
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._settings = _locale.setlocale(locale.LC_ALL), socket.getdefaulttimeout()
        self._loggers = {logger: list(logger.handlers) for logger in _all_loggers()}
        self._levels = logging.root.level, logging.root.manager.disable
        self._handler_count = _handler_count()
        self._variables: dict[bytes, bytes | None] = {}  # the old values of those that changed

    def is_changed(self) -> bool:
        if (umask := os.umask(self._umask)) != self._umask:  # it can only be read by setting it
            os.umask(umask)
        return (
            umask != self._umask
            or self._variables_differ()
            or _folder() != self._folder
            or list(map(_signal.getsignal, _SIGNALS)) != self._handlers
            or _signal.pthread_sigmask(_signal.SIG_BLOCK, ()) != self._mask
            or (sys.stdin, sys.stdout, sys.stderr) != self._streams
            or (_locale.setlocale(locale.LC_ALL), socket.getdefaulttimeout()) != self._settings
            or self._logging_differs()
        )

    def restore(self) -> bool:
        """Put everything back. Return whether anything had been changed."""
        if not self.is_changed():
            return False
        self._restoring = True
        self._restore_variables()
        with suppress(OSError):  # it is gone, and steps that need it will say so
            os.chdir(self._folder)
        self._restoring = False
        os.umask(self._umask)
        for number, handler in zip(_SIGNALS, self._handlers, strict=True):
            if handler is not None:
                _signal.signal(number, handler)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._mask)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        sys.stdin, sys.stdout, sys.stderr = self._streams
        locale.setlocale(locale.LC_ALL, self._settings[0])
        socket.setdefaulttimeout(self._settings[1])
        for logger in _all_loggers():
            logger.handlers[:] = self._loggers.get(logger, ())
        logging.root.setLevel(self._levels[0])
        logging.disable(self._levels[1])
        self._handler_count = _handler_count()
        return True

    def _variables_differ(self) -> bool:
        changes = self._variables
        return bool(changes) and any(os.environb.get(k) != x for k, x in list(changes.items()))

    def _restore_variables(self) -> None:
        while self._variables:
            name, value = self._variables.popitem()
            if value is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
        time.tzset()

    def _logging_differs(self) -> bool:
        root = logging.root
        levels = root.level, root.manager.disable
        if levels != self._levels or root.handlers != self._loggers[root]:
            return True
        if _handler_count() == self._handler_count:  # no new handler, so no logger needs a look
            return False
        for logger in _all_loggers():
            for handler in set(logger.handlers).difference(self._loggers.get(logger, ())):
                if not isinstance(handler, logging.NullHandler):
                    return True
        self._handler_count = _handler_count()
        return False

    def _track_variables(self, change: Callable[..., None]) -> Callable[..., None]:
        def tracked(name: str | bytes, *value: str | bytes) -> None:
            before = os.environb.get(key := os.fsencode(name))
            if before != next(map(os.fsencode, value), None) and not self._is_lasting():
                if self._on_change:
                    self._on_change("its environment")
                self._variables.setdefault(key, before)
            change(name, *value)

        return tracked

    def _track_handlers(self, add: Callable[..., None]) -> Callable[..., None]:
        def tracked(logger: logging.Logger, handler: logging.Handler) -> None:
            is_new = handler not in logger.handlers
            add(logger, handler)
            if is_new and self._is_lasting():
                self._loggers[logger] = [*self._loggers.get(logger, ()), handler]

        return tracked

    def _track_chdir(self, change: Callable[..., None]) -> Callable[..., None]:
        def tracked(path: int | str) -> None:
            moves = isinstance(path, int) or os.path.realpath(path) != self._folder
            if moves and self._on_change and not self._is_lasting():
                self._on_change("its folder")
            change(path)

        return tracked

    def _is_lasting(self) -> bool:
        """Whether a change should stay: it comes from an import, or from a reload of `.env`."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__name__") not in (
            "importlib._bootstrap",
            "duly.config.workspace",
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


def _handler_count() -> int:
    return len(logging._handlerList)  # type: ignore[attr-defined]
