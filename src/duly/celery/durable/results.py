"""A durable task's result goes to the app's own backend: with its commit, if that is the same Redis."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery import states
from celery.backends.redis import RedisBackend

from duly.celery.durable import batches
from duly.ledger.records import StoredResult

if TYPE_CHECKING:  # the real base is known only at run time
    _Backend = Any
else:
    _Backend = object


class ResultsMixin(_Backend):  # type: ignore[misc]
    """Mixed into the app's own backend, which is its `own_class`."""

    own_class: type

    def mark_as_done(self, task_id: str, *args: object, **options: object) -> Any:
        batches.body_has_ended(task_id)
        return super().mark_as_done(task_id, *args, **options)

    def mark_as_failure(self, task_id: str, *args: object, **options: object) -> None:
        batches.body_has_ended(task_id)
        super().mark_as_failure(task_id, *args, **options)
        if (pending := batches.current()) and pending.is_of(task_id):
            pending.is_marked_failed = True

    def mark_as_retry(self, task_id: str, *args: object, **options: object) -> Any:
        batches.body_has_ended(task_id)
        return super().mark_as_retry(task_id, *args, **options)

    def _store_result(
        self,
        task_id: str,
        result: object,
        state: str,
        traceback: str | None = None,
        request: object = None,
        **options: object,
    ) -> object:
        if not ((pending := batches.collecting()) and pending.owner and self._is_in_ledger):
            return super()._store_result(
                task_id, result, state, traceback, request=request, **options
            )
        meta = self._get_result_meta(result, state, traceback, request) | {"task_id": task_id}
        stored: StoredResult = {"value": self.encode(meta), "db": int(self.connparams["db"])}
        if expires := self.failure_expires if state == states.FAILURE else self.expires:
            stored["expires"] = expires
        results, key = (
            pending.batch.setdefault("results", {}),
            self.get_key_for_task(task_id).decode(),
        )
        if key not in results or self.decode(results[key]["value"])["status"] != states.SUCCESS:
            results[key] = stored
        return result

    def _get_task_meta_for(self, task_id: str, *args: object, **options: object) -> object:
        """A task's hooks and signals read its result before it is committed."""
        results = (pending := batches.collecting()) and pending.batch.get("results")
        if results and (stored := results.get(self.get_key_for_task(task_id).decode())):
            return self.decode_result(stored["value"])
        return super()._get_task_meta_for(task_id, *args, **options)

    def flush_results(self) -> None:
        """Store them now, for code that cannot wait for the commit."""
        if (pending := batches.collecting()) and (results := pending.batch.pop("results", None)):
            pending.ledger.tasks.send({"results": results})

    @cached_property
    def _is_in_ledger(self) -> bool:
        """Whether its records are JSON, in any database of the ledger's server."""
        if self.own_class is not RedisBackend or self.serializer != "json" or self.compression:
            return False
        address, own = batches.ledger().connection.address, self.connparams
        if (own.get("username") or None) != (address.login.get("username") or None):
            return False  # the ledger's user may have no right to its keys
        if address.socket:
            return bool(own.get("path") == address.socket)
        return not address.primary and (own.get("host"), int(own.get("port", 0))) in address.hosts
