"""Where messages arrive in tests: a webhook, chats, a mail server and GitHub's API, all on loopback."""

import html
import json
import re
import subprocess
import threading
from dataclasses import dataclass
from email import message_from_bytes, policy
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from support import free_port

HANG_UP = "hang up"


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes
    status: object = None

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """Answers 200, once the `script` is used up. Use it in a `with`.

    An item of the script is a status, (status, headers), (status, headers, body), HANG_UP, or a
    function of the request that returns one of those.
    """

    def __init__(self, *script):
        self.script, self.requests = list(script), []
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                url = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(
                    self.command, url.path, dict(parse_qsl(url.query)), self.headers, body
                )
                receiver.requests.append(request)
                answer = receiver.script.pop(0) if receiver.script else receiver.answer
                answer = answer(request) if callable(answer) else answer
                answer = answer if isinstance(answer, tuple) else (answer,)
                request.status, headers, reply = (*answer, {}, {})[:3]
                if request.status != HANG_UP:
                    reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                    self.send_response(request.status)
                    for name, value in (headers | {"Content-Length": len(reply)}).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(reply)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a sender that was killed
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.apprise_url = f"json://127.0.0.1:{self.port}/chat"  # a chat, as far as duly can tell
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, request):
        return 200

    @property
    def texts(self):
        """What was accepted, as a webhook or by `apprise_url`."""
        bodies = [request.json for request in self.requests if request.status == 200]
        return [body.get("text", body.get("message")) for body in bodies]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Chats(Receiver):
    """Telegram, Discord, Slack, Mattermost and ntfy, each under its name, with their limits."""

    def answer(self, request):
        service, body = request.path.split("/")[1] or "ntfy", request.json
        if why := next(getattr(self, f"_{service}")(body, request), None):
            return 400, {}, {"ok": False, "description": why}
        return 200, {}, b"ok" if service == "slack" else {"ok": True}

    def _telegram(self, body, request):
        text, mode = body["text"], body.get("parse_mode", "").lower()
        if mode == "html":
            tags = set(re.findall(r"</?([^\s>]*)", text))
            if tags - {"b", "i", "u", "s", "a", "code", "pre", "blockquote"}:
                yield "can't parse entities: unsupported start tag"
            if any(text.count(f"</{x}>") != len(re.findall(f"<{x}[ >]", text)) for x in tags):
                yield "can't parse entities: can't find the end tag"
            text = html.unescape(re.sub(r"<[^>]*>", "", text))
        elif mode == "markdown":  # the first version, in which nothing nests
            entity = r"(?s)\\[_*`[]|```(.*?)```|`(.*?)`|\*(.*?)\*|_(.*?)_|\[(.*?)\](?:\(.*?\))?"
            if re.search(r"[_*`[]", re.sub(entity, "", text)):
                yield "can't parse entities: can't find the end of the entity"
            text = re.sub(entity, lambda x: x[x.lastindex] if x.lastindex else "x", text)
        if not 0 < len(text.strip().encode("utf-16-le")) // 2 <= 4096:
            yield "the message is empty or too long"

    def _discord(self, body, request):
        if not 0 < len(body.get("content", "").strip()) <= 2000 and not body.get("embeds"):
            yield "content must be 1 to 2000 in length"
        for embed in body.get("embeds", ()):
            if len(embed["title"]) > 256 or len(embed["description"]) > 4096:
                yield "the embed is too long"

    def _slack(self, body, request):
        for block in (x for y in body.get("attachments", ()) for x in y.get("blocks", ())):
            most = {"header": 150, "section": 3000}.get(block["type"])
            if most and not 0 < len(block["text"]["text"]) <= most:
                yield "invalid_blocks"

    def _mattermost(self, body, request):
        if not body.get("text"):
            yield "No text specified."

    def _ntfy(self, body, request):
        if len(request.body) > 8192 or len(body["message"].encode()) >= 4096:
            yield "JSON body too large"


def github_refusal(request, token):
    if not request.headers["User-Agent"]:
        return 403, {}, b"Please make sure your request has a User-Agent header."
    if request.headers["X-GitHub-Api-Version"] not in (None, "2022-11-28"):
        return 400, {}, {"message": "The version is not supported."}
    if request.headers["Authorization"] != f"Bearer {token}":
        return 401, {}, {"message": "Bad credentials"}
    return None


class GitHub(Receiver):
    """Lists and creates the pull requests of one repository, whose branches are in `remote`."""

    def __init__(self, remote, repository="acme/site", token="test-github-token"):
        super().__init__()
        self.remote, self.repository, self.token, self.pulls = remote, repository, token, []

    def branches(self):
        command = ["git", "-C", self.remote, "branch", "--format=%(refname:short)"]
        return subprocess.check_output(command, text=True).split()

    def answer(self, request):
        if refusal := github_refusal(request, self.token):
            return refusal
        if request.path != f"/repos/{self.repository}/pulls":
            return 404, {}, {"message": "Not Found"}
        return self._create(request.json) if request.method == "POST" else self._list(request.query)

    def _list(self, query):
        state, head = query.get("state", "open"), query.get("head", "")
        found = [pull for pull in self.pulls if state in ("all", pull["state"])]
        # The filter counts only in the form OWNER:BRANCH.
        found = [pull for pull in found if ":" not in head or pull["head"]["label"] == head]
        return 200, {}, found[::-1][:30]

    def _create(self, given):
        owner, head = self.repository.split("/")[0], given.get("head", "").rpartition(":")[2]
        valid = {"head": head in self.branches(), "base": given.get("base") in self.branches()}
        valid |= {"title": 0 < len(given.get("title", "")) <= 256}
        valid |= {"body": len(given.get("body", "")) <= 65_536}
        errors = [{"field": field, "code": "invalid"} for field, ok in valid.items() if not ok]
        if any(pull["head"]["ref"] == head and pull["state"] == "open" for pull in self.pulls):
            exists = f"A pull request already exists for {owner}:{head}."
            errors.append({"code": "custom", "message": exists})
        between = ["git", "-C", self.remote, "rev-list", f"{given.get('base')}..{head}"]
        if not errors and not subprocess.check_output(between):
            errors.append({"code": "custom", "message": "No commits between the branches."})
        if errors:
            return 422, {}, {"message": "Validation Failed", "errors": errors}
        number = len(self.pulls) + 1
        pull = {"number": number, "state": "open", "title": given["title"]}
        pull |= {"body": given.get("body"), "base": {"ref": given["base"]}}
        pull |= {"head": {"ref": head, "label": f"{owner}:{head}"}}
        self.pulls.append(pull | {"html_url": f"{self.url}/{self.repository}/pull/{number}"})
        return 201, {}, self.pulls[-1]


class MailServer:
    """Keeps what it accepts in `mails`. Its `script` has the replies to the first DATA commands."""

    def __init__(self, *script):
        self.script, self.mails, port = list(script), [], free_port()
        self.url = f"mailto://127.0.0.1:{port}?from=duly@example.com&to=owner@example.com"
        self.login_reply = "535 No"
        self._controller = Controller(
            self,
            "127.0.0.1",
            port,
            server_hostname="localhost",
            auth_require_tls=False,
            authenticator=lambda *_: AuthResult(
                success=False, handled=False, message=self.login_reply
            ),
        )
        self._controller.ready_timeout = 30
        self._controller.start()

    async def handle_DATA(self, server, session, envelope):
        reply = self.script.pop(0) if self.script else "250 OK"
        if reply == HANG_UP or reply.startswith("250"):
            self.mails.append(message_from_bytes(envelope.content, policy=policy.default))
        if reply == HANG_UP:
            server.transport.abort()
        return reply

    @property
    def texts(self):
        bodies = (mail.get_body(("plain",)).get_content() for mail in self.mails)
        return [body.replace("\r\n", "\n").strip() for body in bodies]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._controller.stop()
