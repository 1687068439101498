"""A model provider on loopback. By its path it speaks one of OpenAI's APIs, Anthropic's or Google's."""

import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

from support import provider_formats, provider_rules


@dataclass
class Reply:
    text: str = "Done."
    tools: list = field(default_factory=list)  # of (name, arguments)
    input: int = 100
    output: int = 50
    cut: bool = False
    cost: float | None = None  # as OpenRouter reports it
    thought: str | None = None  # reasoning, which is signed and must come back as it went
    usage: dict = field(default_factory=dict)  # further counts, by the API's own names
    error: dict | None = None  # with which OpenRouter breaks a reply off


@dataclass
class Failure:
    status: int
    error: dict
    headers: dict = field(default_factory=dict)


def calls(name, /, **arguments):
    return Reply("", [(name, arguments)])


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def api(self):
        marks = {"/responses": "responses", "/messages": "anthropic", "enerateContent": "google"}
        return next((api for mark, api in marks.items() if mark in self.path), "chat")

    @property
    def model(self):
        return self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0]

    @property
    def cap(self):
        """The most tokens that the reply may have."""
        names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
        given = self.body | self.body.get("generationConfig", {})
        return next((given[name] for name in names if name in given), None)

    @property
    def messages(self):
        return next((self.body[x] for x in ("messages", "input", "contents") if x in self.body), [])

    @property
    def results(self):
        """What the tools have returned so far."""
        return [x.text for x in provider_formats.parts(self) if x.kind == "result"]

    @property
    def turn(self):
        """How often the model has answered so far."""
        theirs = (x.by_model for x in provider_formats.parts(self))
        return sum(by_model for by_model, _ in groupby(theirs))

    @property
    def prompt(self):
        """The first message, without the paragraph that tells the model its slot."""
        text = next(x.text for x in provider_formats.parts(self) if x.kind == "text")
        return re.sub(r"\n\n\(This run is for .*", "", text)

    @property
    def declarations(self):
        tools = self.body.get("tools") or ()
        return [y for x in tools for y in x.get("functionDeclarations", [x.get("function", x)])]

    @property
    def tools(self):
        return [tool.get("name") for tool in self.declarations]


class Loopback(ThreadingHTTPServer):
    """Answers each request with `respond(handler, body)`: a status, headers, and bytes or JSON."""

    request_queue_size = 1024

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.url = respond, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Tests kill clients."""

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, headers, answer = self.server.respond(self, body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        usual = {"content-type": "application/json", "content-length": len(data)}
        for name, value in (usual | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Provider(Loopback):
    """Gives the replies in `script` first, and then whatever `answer(request)` returns.

    A request that the real provider would refuse gets its 400, and the reason goes to `refusals`.
    """

    def __init__(self):
        super().__init__(self._respond)
        self.requests, self.script, self.answer = [], [], lambda request: Reply()
        self.refusals = []

    def reply_to(self, request):
        """Return a Reply or a Failure."""
        self.requests.append(request)
        if reason := provider_rules.refusal(request):
            self.refusals.append(reason)
            return Failure(400, provider_formats.invalid(request, reason))
        return self.script.pop(0) if self.script else self.answer(request)

    def _respond(self, handler, body):
        headers = {name.lower(): value for name, value in handler.headers.items()}
        request = Request(handler.path, headers, json.loads(body))
        reply = self.reply_to(request)
        if isinstance(reply, Failure):
            return reply.status, reply.headers, provider_formats.failure(reply, request)
        if request.body.get("stream") or ":stream" in request.path:
            events = provider_formats.stream(reply, request)
            return 200, {"content-type": "text/event-stream"}, events
        return 200, {}, provider_formats.whole(reply, request)


def policies(provider):
    """Return a policies file in which every provider is this one, and `local/tiny` has a price."""
    tables = [
        f'[providers.{name}]\nbase_url = "{provider.url}{path}"\napi_key = "key-of-{name}-1234"\n'
        for name, path in {
            "openai": "/v1",
            "openrouter": "/v1",
            "anthropic": "",
            "google": "",
        }.items()
    ]
    local = f'[providers.local]\nbase_url = "{provider.url}/v1"\n'
    return "".join([*tables, local, '[prices."local/tiny"]\ninput = 1.0\noutput = 2.0\n'])
