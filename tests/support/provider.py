"""A model provider on loopback. By its path it speaks OpenAI's, Anthropic's or Google's format."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    text: str = "Done."
    tools: list = field(default_factory=list)  # of (name, arguments)
    input: int = 100
    output: int = 50
    cut: bool = False
    cost: float | None = None  # as OpenRouter reports it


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
    def results(self):
        """What the tools have returned so far, in OpenAI's format."""
        return [x["content"] for x in self.body["messages"] if x["role"] == "tool"]

    @property
    def turn(self):
        return sum(x["role"] == "assistant" for x in self.body["messages"])

    @property
    def prompt(self):
        content = self.body["messages"][0]["content"]
        return content if isinstance(content, str) else content[0]["text"]

    @property
    def tools(self):
        return [tool["function"]["name"] for tool in self.body.get("tools", ())]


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
    """Gives the replies in `script` first, and then whatever `answer(request)` returns."""

    def __init__(self):
        super().__init__(self._respond)
        self.requests, self.script, self.answer = [], [], lambda request: Reply()

    def _respond(self, handler, body):
        headers = {name.lower(): value for name, value in handler.headers.items()}
        self.requests.append(request := Request(handler.path, headers, json.loads(body)))
        reply = self.script.pop(0) if self.script else self.answer(request)
        if isinstance(reply, Failure):
            wrapper = {"type": "error"} if "/messages" in request.path else {}
            return reply.status, reply.headers, wrapper | {"error": reply.error}
        write = _anthropic if "/messages" in request.path else _openai
        return 200, {}, (_google if ":generate" in request.path else write)(reply, request)


def _openai(reply, request):
    tools = [
        {
            "id": f"call_{request.turn}_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for n, (name, arguments) in enumerate(reply.tools)
    ]
    message = {"role": "assistant", "content": reply.text or None, "tool_calls": tools or None}
    finish = "length" if reply.cut else "tool_calls" if tools else "stop"
    usage = {"prompt_tokens": reply.input, "completion_tokens": reply.output}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1_800_000_000,
        "model": request.body["model"],
        "provider": "Loopback",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": usage | {"total_tokens": reply.input + reply.output, "cost": reply.cost},
    }


def _anthropic(reply, request):
    tools = [
        {"type": "tool_use", "id": f"toolu_{request.turn}_{n}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(reply.tools)
    ]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request.body["model"],
        "content": tools or [{"type": "text", "text": reply.text}],
        "stop_reason": "max_tokens" if reply.cut else "tool_use" if tools else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": reply.input, "output_tokens": reply.output},
    }


def _google(reply, request):
    tools = [{"functionCall": {"name": name, "args": args}} for name, args in reply.tools]
    content = {"role": "model", "parts": tools or [{"text": reply.text}]}
    return {
        "candidates": [{"content": content, "finishReason": "MAX_TOKENS" if reply.cut else "STOP"}],
        "modelVersion": request.path.rpartition("/")[2].partition(":")[0],
        "usageMetadata": {
            "promptTokenCount": reply.input,
            "candidatesTokenCount": reply.output,
            "totalTokenCount": reply.input + reply.output,
        },
    }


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
