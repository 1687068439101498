"""The outside world: a receiver of deliveries, and a model provider that bills what it serves."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 10, 250
CALL_USD = (INPUT_TOKENS * 1.0 + OUTPUT_TOKENS * 10.0) / 1e6  # at the prices in policies/


class World(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url, self.bills = root, f"http://127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed all the time."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = json.loads(self.rfile.read(int(self.headers["content-length"]))), {}
        if self.path == "/deliveries":
            with (self.server.root / "deliveries" / body["run"]).open("a") as letters:
                letters.write("letter\n")
        else:
            self.server.bills.append((time.time(), CALL_USD))
            message = {"role": "assistant", "content": "It."}
            usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
            answer = {"id": "1", "object": "chat.completion", "created": 1, "model": "tiny"}
            answer["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
            answer["usage"] = usage | {"total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
        time.sleep(0.1)  # time for a crash to hide the answer
        text = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass
