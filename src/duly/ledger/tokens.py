"""OAuth tokens, which the ledger sees only sealed, and the turn to refresh each."""

from duly.ledger import keys
from duly.ledger.link import Link


class Tokens:
    def __init__(self, link: Link) -> None:
        self._link = link

    def read(self, login: str) -> bytes | None:
        sealed: bytes | None = self._link.call("HGET", keys.TOKEN + login, "sealed")
        return sealed

    def store(self, login: str, sealed: bytes, serial: int) -> None:
        request = {"login": login, "holder": "", "sealed": sealed.decode(), "serial": serial}
        self._link.run("token", request)

    def take_turn(self, login: str, holder: str, seconds: float) -> bool:
        request = {"login": login, "holder": holder, "lease": round(seconds * 1000)}
        return bool(self._link.run("token", request)["mine"])

    def end_turn(self, login: str, holder: str) -> None:
        self._link.run("token", {"login": login, "holder": holder, "release": True})
