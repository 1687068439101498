"""Spares a durable app's callers the subscriptions that Celery's Redis backend makes in advance.

It subscribes to every result as it is sent, which costs a caller as much as the sending itself. Here
`get()` reads the result first, and subscribes only if it has to wait.
"""

from contextlib import suppress
from typing import Any

from kombu.utils.compat import detect_environment

from duly.celery.durable import batches
from duly.celery.durable.chords import sends_header
from duly.celery.durable.results import ResultsMixin
from duly.errors import Unavailable


class WaitingMixin(ResultsMixin):
    @property
    def _subscribes_late(self) -> bool:
        # Under gevent, a result's callbacks are called though nobody waits for it.
        return batches.is_active() and detect_environment() == "default" and self._is_in_ledger

    def on_task_call(self, producer: object, task_id: str) -> None:
        if not self._subscribes_late:
            super().on_task_call(producer, task_id)

    def add_pending_result(self, result: object, *args: object, **options: object) -> Any:
        is_for_get = not (args or options)  # `then()` says whether its reference is weak
        if (is_for_get or sends_header.get()) and self._subscribes_late:
            return result
        return super().add_pending_result(result, *args, **options)

    def on_result_fulfilled(self, result: object) -> None:
        """Celery unsubscribes for every result that is collected, even if it has no subscription."""
        if getattr(self.result_consumer, "subscribed_to", True):
            super().on_result_fulfilled(result)

    def read_if_ready(self, result: Any) -> bool:
        """Give a result its value if it has one, in one round trip."""
        _flush()
        if self._subscribes_late and (text := self._read(self.get_key_for_task(result.id))):
            result._maybe_set_cache(self.decode_result(text))
        return bool(result._cache)

    def _read(self, key: bytes) -> Any:
        connection = batches.ledger().connection
        if int(self.connparams["db"]) == connection.address.db:
            with suppress(Unavailable):  # then the backend has its own rules for an outage
                return connection.call("GET", key)  # which takes half as long as its client
        return self._ensure_retryable(self.get, key)

    def wait_for_pending(self, result: object, **options: object) -> Any:
        if self._subscribes_late:
            super().add_pending_result(result)
        return super().wait_for_pending(result, **options)

    def iter_native(self, result: Any, **options: object) -> Any:
        _flush()
        for each in result.results if self._subscribes_late else ():
            if getattr(each, "_cache", True) is None:
                super().add_pending_result(each, weak=True)
        return super().iter_native(result, **options)


def _flush() -> None:
    """A hook that waits for a task of its own would otherwise wait for ever."""
    if pending := batches.collecting():
        pending.flush()
