"""OAuth tokens, which the ledger sees only encrypted, and the lock for refreshing each.

duly:token:LOGIN   hash   sealed (the encrypted token), serial; holder, due (the lock)
"""

from duly.ledger import keys
from duly.ledger.connection import Connection
from duly.ledger.replies import Reply
from duly.ledger.scripts import Script


class TokenReply(Reply):
    mine: bool  # whether the caller holds the lock


_TOKEN = Script("token", TokenReply)


class Tokens:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def read(self, login: str) -> bytes | None:
        sealed: bytes | None = self._connection.call("HGET", keys.TOKEN + login, "sealed")
        return sealed

    def store(self, login: str, sealed: bytes, serial: int) -> None:
        request = {"login": login, "holder": "", "sealed": sealed.decode(), "serial": serial}
        self._connection.run(_TOKEN, request)

    def lock(self, login: str, holder: str, seconds: float) -> bool:
        request = {"login": login, "holder": holder, "lease": round(seconds * 1000)}
        return bool(self._connection.run(_TOKEN, request)["mine"])

    def unlock(self, login: str, holder: str) -> None:
        self._connection.run(_TOKEN, {"login": login, "holder": holder, "release": True})
