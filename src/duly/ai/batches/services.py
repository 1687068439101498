"""Creates a batch at a provider, and finds it again if the answer to that was lost.

No provider takes an idempotency key for this. pydantic-ai's own `batch_create` sets no label, so for
OpenAI and Google, which keep one, duly makes that request itself. All the others are pydantic-ai's.
"""

import json
from collections.abc import AsyncIterator, Sequence
from io import BytesIO
from typing import Any, cast

from pydantic_ai.models import Model
from pydantic_ai.models.batch import EncodedBatchRequest

CREATE_SECONDS = 600  # for which a request to create a batch is waited on
_CLOCK_SKEW = 900  # seconds by which this host's clock may differ from the provider's


def has_labels(model: Model) -> bool:
    return model.system != "anthropic"


async def create(model: Model, label: str, requests: Sequence[EncodedBatchRequest]) -> str:
    """Return the provider's name for the new batch."""
    if not has_labels(model):
        return (await model.batch_create(requests)).id
    client, bodies = _client(model), [(x.custom_id, json.loads(x.body)) for x in requests]
    if model.system == "openai":
        endpoint = "/v1/responses"
        lines = [{"custom_id": x, "method": "POST", "url": endpoint, "body": y} for x, y in bodies]
        file = await client.files.create(file=(f"{label}.jsonl", _jsonl(lines)), purpose="batch")
        batch = await client.batches.create(
            input_file_id=file.id,
            endpoint=endpoint,
            completion_window="24h",
            metadata={"duly": label},
        )
        return str(batch.id)
    text = _jsonl([{"key": name, "request": body} for name, body in bodies])
    about = {"mime_type": "application/jsonl", "display_name": label}
    file = await client.aio.files.upload(file=BytesIO(text), config=about)
    job = await client.aio.batches.create(
        model=model.model_name, src=file.name, config={"display_name": label}
    )
    return str(job.name)


async def candidates(model: Model, label: str, sent: float, calls: int) -> AsyncIterator[str]:
    """Yield the batches that may be the one with this label, of so many calls, sent at that time.

    With labels there is at most one. Anthropic's must be told apart by their results.
    """
    client, earliest = _client(model), sent - _CLOCK_SKEW
    if model.system == "openai":
        async for batch in client.batches.list(limit=100):  # newest first
            if (batch.metadata or {}).get("duly") == label:
                yield batch.id
            if batch.created_at < earliest:
                return
    elif has_labels(model):
        async for job in await client.aio.batches.list(
            config={"page_size": 100}
        ):  # in no set order
            if job.display_name == label:
                yield job.name
    else:
        async for batch in client.beta.messages.batches.list(limit=100):  # newest first
            if (created := batch.created_at.timestamp()) < earliest:
                return
            counts = batch.request_counts
            size = counts.processing + counts.succeeded + counts.errored
            if size + counts.canceled + counts.expired == calls and (
                created <= sent + CREATE_SECONDS + _CLOCK_SKEW
            ):
                yield batch.id


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status in an error of pydantic-ai's, OpenAI's SDK or Google's."""
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def _client(model: Model) -> Any:
    return cast("Any", model).client


def _jsonl(lines: Sequence[object]) -> bytes:
    """In ASCII, since pydantic-ai may read it back, and would end a line at U+2028."""
    return "\n".join(json.dumps(line, separators=(",", ":")) for line in lines).encode()
