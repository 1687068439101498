"""A provider that keeps a bill, with Claude's prompt cache and the three batch APIs."""

import json
import math
import re
import threading
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from email import message_from_bytes
from itertools import count
from urllib.parse import parse_qs, urlsplit

from support import provider_formats
from support.provider import Failure, Provider, Request

# List prices, in dollars for a million tokens: in, out, read from the cache, and written to it.
PRICES = {
    "claude-sonnet-5-5": (2, 10, 0.1, 2.5),
    "claude-haiku-4-5": (1, 5, 0.1, 1.25),
    "gpt-4o-mini": (0.15, 0.6, 0.075, 0.15),
    "gemini-3-flash-preview": (0.5, 3, 0.05, 0.5),
}
# The most requests and bytes in one batch. Google limits only the size of its file.
LIMITS = {
    "anthropic": (100_000, 256_000_000),
    "responses": (50_000, 200_000_000),
    "google": (math.inf, 2_000_000_000),
}
_PAGE = 2  # of a list of batches, whatever is asked for, so that a client has to turn pages


class Refused(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


@dataclass
class Batch:
    id: str
    api: str
    requests: dict  # by the caller's ids
    about: dict = field(default_factory=dict)  # what the API echoes
    created: float = field(default_factory=time.time)
    results: dict = field(default_factory=dict)  # a Reply or a Failure, for those that have run
    state: str = "running"  # or cancelling, and then completed, cancelled, expired or failed

    @property
    def has_ended(self):
        return self.state not in ("running", "cancelling")


class BillingProvider(Provider):
    """A batch ends when it is first polled, unless `holds` is set. Then `work` and `end` move it.

    `hook(event, batch)` is called at "creating", "created" and "reading". It may raise.
    The LIMITS are divided by `scale`.
    """

    def __init__(self):
        super().__init__()
        self.batches, self.files, self.bill, self.holds = [], {}, [], False
        self.hook, self.scale = lambda event, batch: None, 1
        self._cache, self._ids, self._lock = set(), count(), threading.RLock()

    @property
    def singles(self):
        """How many calls were billed at the full price."""
        return sum(not in_batch for _, in_batch in self.bill)

    @property
    def total(self):
        return sum(usd for usd, _ in self.bill)

    def reply_to(self, request, in_batch=False):
        if isinstance(reply := super().reply_to(request), Failure):
            return reply
        fresh, read, written = reply.input, 0, 0
        if request.api == "anthropic" and not reply.input:  # it is left to be counted
            fresh, read, written = self._count(request)
            counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
            reply = replace(reply, input=fresh, usage=counts)
        tokens = zip((fresh, reply.output, read, written), PRICES[request.model], strict=True)
        self.bill.append((sum(x * price for x, price in tokens) / 1e6 / (1 + in_batch), in_batch))
        return reply

    def _count(self, request):
        """Return the tokens that are fresh, read and written. A hit needs the very same prefix."""
        blocks = [*request.body.get("tools", ())]
        for content in (message["content"] for message in request.messages):
            blocks += [{"text": content}] if isinstance(content, str) else content
        marks = [n for n, block in enumerate(blocks, 1) if "cache_control" in block]
        marks += [len(blocks)] * ("cache_control" in request.body)
        texts = [json.dumps({k: v for k, v in x.items() if k != "cache_control"}) for x in blocks]
        prefixes = ["".join(texts[:n]) for n in range(len(texts) + 1)]
        marked = [prefixes[n] for n in marks if len(prefixes[n]) // 4 >= 1024]
        reach = prefixes[: max(marks, default=-1) + 1]
        read = max((len(x) // 4 for x in reach if x in self._cache), default=0)
        written = max((len(x) // 4 - read for x in marked), default=0)
        self._cache.update(marked)
        return len(prefixes[-1]) // 4 - read - written, read, written

    def work(self, batch, calls=None):
        for name in [x for x in batch.requests if x not in batch.results][:calls]:
            batch.results[name] = self.reply_to(batch.requests[name], in_batch=True)

    def end(self, batch, state="completed"):
        if state == "completed":
            self.work(batch)
        batch.state = state

    def _respond(self, handler, body):
        if not re.search(r"/batches|/files|:batchGenerate|/upload", handler.path):
            return super()._respond(handler, body)
        url, headers = urlsplit(handler.path), handler.headers
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        api = self._anthropic if "/messages" in url.path else self._openai
        api = self._google if "x-goog-api-key" in headers or "/upload" in url.path else api
        try:
            answer = api(handler.command, url.path, query, headers, body)
        except Refused as refusal:
            return refusal.status, {}, {"error": {"code": refusal.status, "message": str(refusal)}}
        return answer if isinstance(answer, tuple) else (200, {}, answer)

    def _create(self, api, prefix, path, lines, sent, about=None):
        most_requests, most_bytes = (x / self.scale for x in LIMITS[api])
        if len(lines) > most_requests or len(sent) > most_bytes:
            raise Refused("The batch is too large.", 413 if len(sent) > most_bytes else 400)
        if not all(isinstance(name, str) and name for name, _ in lines):
            raise Refused("Each request's id must be text.")
        if not lines or len(dict(lines)) < len(lines):
            raise Refused("A batch needs requests, each with an id of its own.")
        if any(body.get("stream") for _, body in lines):
            raise Refused("A batch cannot stream.")
        requests = {name: Request(path, {}, body) for name, body in lines}
        batch = Batch(f"{prefix}{next(self._ids)}", api, requests, about or {})
        self.hook("creating", batch)
        self.batches.append(batch)
        self.hook("created", batch)
        return batch

    def _get(self, name, action=""):
        if not (batch := next((x for x in self.batches if x.id == name), None)):
            raise Refused("There is no such batch.", 404)
        with self._lock:
            if action == "cancel":
                if batch.has_ended:
                    raise Refused("The batch has already ended.", 409)
                batch.state = "cancelling"
            elif batch.state == "cancelling":
                self.end(batch, "cancelled")
            elif batch.state == "running" and not self.holds:
                self.end(batch)
        return batch

    def _page(self, api, after):
        listed = [x for x in reversed(self.batches) if x.api == api]
        rest = listed[[x.id for x in listed].index(after) + 1 :] if after else listed
        return rest[:_PAGE], len(rest) > _PAGE

    def _listing(self, api, after, show):
        page, more = self._page(api, after)
        return {"data": list(map(show, page)), "has_more": more, "last_id": page and page[-1].id}

    def _lines(self, batch, write):
        """In reverse, since no order is promised."""
        self.hook("reading", batch)
        lines = (
            write(x, batch.results.get(x), batch.requests[x]) for x in reversed(batch.requests)
        )
        return "\n".join(json.dumps(line) for line in lines if line).encode()

    def _anthropic(self, method, path, query, headers, body):
        def show(batch):
            failed = sum(isinstance(x, Failure) for x in batch.results.values())
            counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
            if batch.has_ended:
                unrun = {_unrun(batch): len(batch.requests) - len(batch.results)}
                counts |= {"succeeded": len(batch.results) - failed, "errored": failed, **unrun}
            else:
                counts["processing"] = len(batch.requests)
            states = {"running": "in_progress", "cancelling": "canceling"}
            results = f"{self.url}/v1/messages/batches/{batch.id}/results"
            return {
                "id": batch.id,
                "type": "message_batch",
                "processing_status": states.get(batch.state, "ended"),
                "request_counts": counts,
                "created_at": _iso(batch.created),
                "expires_at": _iso(batch.created + 86_400),
                "results_url": results if batch.has_ended else None,
            }

        def line(name, reply, request):
            if isinstance(reply, Failure):
                result = {"type": "errored", "error": provider_formats.failure(reply, request)}
            elif reply:
                result = {"type": "succeeded", "message": provider_formats.whole(reply, request)}
            else:
                result = {"type": _unrun(batch)}
            return {"custom_id": name, "result": result}

        name, _, action = path.partition("/batches")[2].lstrip("/").partition("/")
        if name:
            batch = self._get(name, action)
            return self._lines(batch, line) if action == "results" else show(batch)
        if method == "GET":
            return self._listing("anthropic", query.get("after_id"), show)
        lines = [(x["custom_id"], x["params"]) for x in json.loads(body)["requests"]]
        if not all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name, _ in lines):
            raise Refused("custom_id must match ^[a-zA-Z0-9_-]{1,64}$")
        return show(self._create("anthropic", "msgbatch_", "/v1/messages", lines, body))

    def _openai(self, method, path, query, headers, body):
        def show(batch):
            kinds = {
                "error" if isinstance(x, Failure) else "output" for x in batch.results.values()
            }
            kinds |= {"error"} if batch.state == "expired" else set()
            files = {f"{kind}_file_id": f"{kind}-{batch.id}" for kind in kinds if batch.has_ended}
            status = batch.state.replace("running", "in_progress")
            usual = {"id": batch.id, "object": "batch", "created_at": int(batch.created)}
            if batch.state == "failed":  # so it says, after it has taken one, that it has no room
                usual["errors"] = {"data": [{"code": "token_limit_exceeded", "message": "Full."}]}
            return usual | batch.about | files | {"status": status}

        def line(name, reply, request):
            if reply is None:
                expired = {
                    "custom_id": name,
                    "error": {"code": "batch_expired", "message": "Late."},
                }
                return kind == "error" and batch.state == "expired" and expired
            failed = isinstance(reply, Failure)
            text = (provider_formats.failure if failed else provider_formats.whole)(reply, request)
            response = {"status_code": reply.status if failed else 200, "body": text}
            return failed == (kind == "error") and {"custom_id": name, "response": response}

        _, _, collection, name, action, *_ = f"{path}//".split("/")
        if collection == "files" and not name:
            form = message_from_bytes(
                f"Content-Type: {headers['content-type']}\n\n".encode() + body
            )
            parts = {
                x.get_param("name", header="content-disposition"): x for x in form.get_payload()
            }
            if (
                parts["purpose"].get_payload() != "batch"
                or ".jsonl" not in parts["file"].get_filename()
            ):
                raise Refused("A batch's file is .jsonl, with the purpose batch.")
            self.files[name := f"file-{next(self._ids)}"] = parts["file"].get_payload(decode=True)
            return {"id": name, "object": "file", "purpose": "batch"}
        if collection == "files":
            kind, _, batch_id = name.partition("-")
            return self.files.get(name) or self._lines(batch := self._get(batch_id), line)
        if name:
            return show(self._get(name, action))
        if method == "GET":
            return self._listing("responses", query.get("after"), show)
        about = json.loads(body)
        file = self.files[about["input_file_id"]]
        lines = list(map(json.loads, file.splitlines()))
        if about["completion_window"] != "24h" or len({x["body"]["model"] for x in lines}) > 1:
            raise Refused("A batch has a window of 24h, and one model.")
        if any((x["method"], x["url"]) != ("POST", about["endpoint"]) for x in lines):
            raise Refused("Each line must be a POST to the batch's endpoint.")
        lines = [(x["custom_id"], x["body"]) for x in lines]
        return show(self._create("responses", "batch_", about["endpoint"], lines, file, about))

    def _google(self, method, path, query, headers, body):
        def show(batch):
            state = {"completed": "succeeded", "cancelling": "running"}.get(
                batch.state, batch.state
            )
            about = {"state": f"BATCH_STATE_{state.upper()}", "createTime": _iso(batch.created)}
            if batch.state == "completed" or (batch.state == "cancelled" and batch.results):
                about["output"] = {"responsesFile": f"files/{batch.id.partition('/')[2]}"}
            return {"name": batch.id, "metadata": batch.about | about, "done": batch.has_ended}

        def line(name, reply, request):
            if isinstance(reply, Failure):
                return {"key": name, "error": {"code": 13, "message": reply.error["message"]}}
            return reply and {"key": name, "response": provider_formats.whole(reply, request)}

        name, _, action = path.rpartition("/")[2].partition(":")
        if headers.get("x-goog-upload-command") == "start":
            return 200, {"x-goog-upload-url": f"{self.url}/upload/f{next(self._ids)}"}, {}
        if path.startswith("/upload"):
            self.files[f"files/{name}"] = body
            return 200, {"x-goog-upload-status": "final"}, {"file": {"name": f"files/{name}"}}
        if action == "download":
            return self._lines(self._get(f"batches/{name}"), line)
        if action == "batchGenerateContent":
            about = json.loads(body)["batch"]
            file = self.files[about["inputConfig"]["fileName"]]
            lines = map(json.loads, file.splitlines())
            path, lines = f"/{name}:generateContent", [(x["key"], x["request"]) for x in lines]
            label = {"displayName": about["displayName"]}
            return show(self._create("google", "batches/b", path, lines, file, label))
        if name != "batches":
            batch = self._get(f"batches/{name}", action)
            return {} if action else show(batch)
        page, more = self._page("google", query.get("pageToken"))
        return {"operations": list(map(show, page))} | (
            {"nextPageToken": page[-1].id} if more else {}
        )


def _unrun(batch):
    return "expired" if batch.state == "expired" else "canceled"


def _iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
