"""An IMAP4rev1 server on loopback, with MOVE and special-use folders: as much as a reader needs."""

import base64
import re
import shlex
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import EmailMessage
from email.policy import SMTP
from itertools import count
from socketserver import StreamRequestHandler, ThreadingTCPServer

USES = {"INBOX": "", "Sent Items": r"\Sent", "Old": r"\Archive"}
_CHANGES = ("store", "move", "expunge")


@dataclass
class Stored:
    uid: int
    message: EmailMessage
    arrived: datetime
    flags: set = field(default_factory=set)


class Imap(ThreadingTCPServer):
    daemon_threads = True
    user, password = "ada", "a-mailbox-password"

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Session)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"imap{'s' * bool(tls)}://127.0.0.1:{self.server_address[1]}"
        self.folders, self.uids, self.validity = {name: [] for name in USES}, count(1), 1
        self.logins, self.hang_ups, self.accepts = 0, 0, lambda bearer: False
        self.refusals = {}  # command -> the text of the NO that it gets, once
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def receive(self, subject, at, *, folder="INBOX", text="Hello.", html=False, **headers):
        message = EmailMessage(SMTP)
        for name, value in (
            {"From": "bo@example.com", "Subject": subject, "Date": at} | headers
        ).items():
            message[name] = value
        message.set_content(text, subtype="html" if html else "plain")
        self.folders[folder].append(stored := Stored(next(self.uids), message, at))
        return stored

    def subjects(self, folder, flag=None):
        return [x.message["Subject"] for x in self.folders[folder] if not flag or flag in x.flags]


class _Session(StreamRequestHandler):
    disable_nagle_algorithm = True
    signed_in, folder, read_only = False, None, False

    def handle(self):
        self.say("* OK ready")
        for line in self.rfile:
            tag, *words = line.decode().strip().split(" ", 2)
            command, rest = words[0].lower(), "".join(words[1:])
            if command == "uid" and self.server.hang_ups:
                self.server.hang_ups -= 1
                return
            if command == "uid":
                command, _, rest = rest.partition(" ")
            allowed = self.signed_in or command in ("capability", "login", "authenticate", "logout")
            allowed &= self.folder is not None or command.lower() not in (
                "search",
                "fetch",
                *_CHANGES,
            )
            allowed &= not (self.read_only and command.lower() in _CHANGES)
            if why := self.server.refusals.pop(command.lower(), None):
                self.say(f"{tag} NO {why}")
                continue
            allowed &= line.isascii()
            verb = getattr(self, f"on_{command.lower()}", None) if allowed else None
            self.say(f"{tag} {(verb(rest) or 'OK done') if verb else 'BAD not here'}")

    def say(self, line):
        self.wfile.write((line if isinstance(line, bytes) else line.encode()) + b"\r\n")

    def chosen(self, uids):
        wanted = set(map(int, uids.split(",")))
        return [(n, x) for n, x in enumerate(self.folder, 1) if x.uid in wanted]

    def on_capability(self, _):
        self.say("* CAPABILITY IMAP4rev1" + " MOVE SPECIAL-USE" * self.signed_in)

    def on_login(self, rest):
        self.server.logins += 1
        self.signed_in = shlex.split(rest) == [self.server.user, self.server.password]
        return None if self.signed_in else "NO [AUTHENTICATIONFAILED] Invalid credentials"

    def on_authenticate(self, mechanism):
        self.say("+ ")
        said = base64.b64decode(self.rfile.readline()).decode()
        found = re.fullmatch(f"user={self.server.user}\1auth=(.+)\1\1", said)
        self.signed_in = bool(mechanism == "XOAUTH2" and found and self.server.accepts(found[1]))
        if mechanism == "PLAIN":
            self.signed_in = said == f"\0{self.server.user}\0{self.server.password}"
        return None if self.signed_in else "NO [AUTHENTICATIONFAILED] Invalid credentials"

    def on_logout(self, _):
        self.say("* BYE")

    def on_list(self, _):
        for name, use in USES.items():
            self.say(f'* LIST ({f"{use} ".lstrip()}\\HasNoChildren) "/" "{name}"')

    def on_select(self, name, read_only=False):
        self.read_only = read_only
        self.folder = self.server.folders[name.strip('"')]
        self.say(f"* {len(self.folder)} EXISTS")
        self.say(f"* OK [UIDVALIDITY {self.server.validity}] stable")

    def on_examine(self, name):
        self.on_select(name, read_only=True)

    def on_status(self, rest):
        self.say(f'* STATUS "{shlex.split(rest)[0]}" (UIDVALIDITY {self.server.validity})')

    def on_search(self, keys):
        if "CHARSET" in keys:  # which some servers refuse, whichever it names
            return "NO [BADCHARSET] The specified charset is not supported."
        day = re.search(r"SINCE (\d+-\w+-\d+)", keys)[1]
        since = datetime.strptime(day, "%d-%b-%Y").replace(tzinfo=UTC).date()
        recent = (x for x in self.folder if x.arrived.date() >= since)
        found = (x.uid for x in recent if "UNSEEN" not in keys or r"\Seen" not in x.flags)
        self.say("* SEARCH" + "".join(f" {uid}" for uid in found))
        return None

    def on_fetch(self, rest):
        for number, stored in self.chosen(rest.split()[0]):
            if "BODY[" in rest:  # as against BODY.PEEK
                stored.flags.add(r"\Seen")
            data, part = bytes(stored.message), "HEADER" * ("[HEADER]" in rest)
            data = data.partition(b"\r\n\r\n")[0] + b"\r\n\r\n" if part else data
            facts = f"UID {stored.uid} FLAGS ({' '.join(stored.flags)}) RFC822.SIZE {len(data)}"
            self.say(f"* {number} FETCH ({facts} BODY[{part}] {{{len(data)}}}")
            self.say(data + b")")

    def on_store(self, rest):
        uids, _, flags = rest.split(" ", 2)
        for _, stored in self.chosen(uids):
            stored.flags.update(flags.strip("()").split())

    def on_move(self, rest):
        uids, target = shlex.split(rest)
        for number, stored in reversed(self.chosen(uids)):
            self.server.folders[target].append(self.folder.pop(number - 1))
            stored.uid = next(self.server.uids)
            self.say(f"* {number} EXPUNGE")

    def on_expunge(self, _):
        self.folder[:] = [x for x in self.folder if r"\Deleted" not in x.flags]
