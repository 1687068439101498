"""Sources: a mailbox, over IMAP. Reading marks nothing as read.

A run reads at most 100 letters, and 1,500 characters of each. On a server without MOVE, archiving
also expunges what was already marked as deleted.
"""

from __future__ import annotations

import csv
import imaplib
import os
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pydantic import BaseModel

from duly import oauth_token, slot_time, step
from flows.http import as_text

if TYPE_CHECKING:
    from imap_tools import BaseMailBox

LOGIN = ["IMAP_URL", "IMAP_USER", "IMAP_PASSWORD or oauth.mail"]
PASSING = (ConnectionError, TimeoutError, socket.gaierror, imaplib.IMAP4.abort)
BUSY = r"\[(UNAVAILABLE|INUSE)\]|Too many simultaneous"  # RFC 5530's codes, and Gmail's words
MOST, QUIET_DAYS = 100, 14


class Letter(BaseModel):
    id: int
    sender: str
    subject: str
    date: str
    text: str


@step(needs=LOGIN, autoretry_for=PASSING, retry_backoff=10)
def unread() -> list[Letter]:
    """What has come since yesterday, and is still unread."""
    with mailbox() as box:
        return read(box, unread_since(box, days=1)[-MOST:])


@step(needs=[*LOGIN, "CONTACTS_CSV"], autoretry_for=PASSING, retry_backoff=10)
def neglected() -> list[dict[str, str]]:
    """The rows of the contacts file to whose `email` nothing has been sent for two weeks."""
    from imap_tools import AND

    since = AND(date_gte=slot_time().date() - timedelta(QUIET_DAYS))
    with mailbox() as box:
        box.folder.set(folder(box, r"\Sent"), readonly=True)
        sent = box.fetch(since, charset=None, headers_only=True, mark_seen=False, bulk=MOST)
        reached = {address.lower() for x in sent for address in (*x.to, *x.cc, *x.bcc)}
    with (
        Path(os.environ["CONTACTS_CSV"]).expanduser().open(encoding="utf-8-sig", newline="") as file
    ):
        rows = csv.DictReader(file, restval="", restkey="")
        rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
        if "email" not in rows.fieldnames:
            raise ValueError(f"{file.name} needs a first line that names a column `email`.")
        known = [{name: row[name] for name in rows.fieldnames} for row in rows]
    return [row for row in known if row["email"].strip().lower() not in {"", *reached}]


@contextmanager
def mailbox() -> Iterator[BaseMailBox]:
    """Open the inbox. The login travels in the clear only to a bridge on this machine."""
    from imap_tools import ImapToolsError, MailBox, MailBoxStartTls, MailBoxUnencrypted

    url = urlsplit(os.environ["IMAP_URL"])
    tls = ssl.create_default_context  # imaplib's own checks no certificate
    box: BaseMailBox
    if url.scheme not in ("imap", "imaps") or not url.hostname:
        raise ValueError("Write IMAP_URL as imaps://HOST, or as imap://HOST for STARTTLS.")
    if url.scheme == "imaps":
        box = MailBox(url.hostname, url.port or 993, timeout=30, ssl_context=tls())
    elif url.hostname in ("localhost", "127.0.0.1", "::1"):
        box = MailBoxUnencrypted(url.hostname, url.port or 143, timeout=30)
    else:
        box = MailBoxStartTls(url.hostname, url.port or 143, timeout=30, ssl_context=tls())
    try:
        if password := os.environ.get("IMAP_PASSWORD"):
            login = box.login if password.isascii() else box.login_utf8  # LOGIN takes only ASCII
            login(os.environ["IMAP_USER"], password)
        else:
            box.xoauth2(os.environ["IMAP_USER"], oauth_token("mail"))
        # Most servers own up to MOVE only now. Without it, a move expunges the whole folder.
        box.client.capabilities = tuple(box.client.capability()[1][0].decode().split())
        yield box
    except (ImapToolsError, imaplib.IMAP4.error) as error:
        if re.search(BUSY, str(error)):
            raise ConnectionError(f"The mail server is busy: {error}") from None
        raise
    finally:
        with suppress(OSError, imaplib.IMAP4.error):  # the line may be what failed
            box.client.logout()


def unread_since(box: BaseMailBox, days: int) -> list[int]:
    from imap_tools import AND

    wanted = AND(seen=False, date_gte=slot_time().date() - timedelta(days))
    return sorted(map(int, box.uids(wanted, charset=None)))  # some servers refuse any charset


def read(box: BaseMailBox, ids: list[int]) -> list[Letter]:
    found = box.fetch(uid_list=list(map(str, ids)), mark_seen=False) if ids else ()
    return [
        Letter(
            id=int(x.uid or 0),
            sender=x.from_values.full if x.from_values else "",
            subject=x.subject,
            date=x.date_str,
            text=x.text.strip()[:1500] or as_text(x.html, 1500),
        )
        for x in found
    ]


def folder(box: BaseMailBox, *uses: str) -> str:
    """Find a folder by the first of these special uses that one has, whatever it is called."""
    folders = box.folder.list()
    for name in (x.name for use in uses for x in folders if use in x.flags):
        return name
    raise LookupError(f"The mailbox has no folder that is marked {uses[0]}. Mark one so.")
