"""What workers do with the ledger: hold leases, claim steps, and report on them."""

import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from duly import limits
from duly.errors import Unavailable, UsageError
from duly.ledger import keys, values
from duly.ledger.link import Command, Link

BEAT = 0.5  # seconds between a worker's renewals
_LONGER, _USUAL_LEASE = 27, limits.LEASE_SECONDS.default
_WAKEUP_SECONDS = 2  # one can be lost with the executor that took it, so idle ones look anyway


def lease() -> float:
    """Return the seconds of a worker's silence after which its steps are claimed again."""
    if (seconds := limits.LEASE_SECONDS.value) < 4 * BEAT:
        raise UsageError(f"{limits.LEASE_SECONDS.setting} is {seconds}. Set it to 2 or more.")
    return seconds


def long_lease() -> float:
    """Return the same for steps that must never run twice at once."""
    return lease() + _LONGER


class Claim(NamedTuple):
    """The right to run one attempt of a step. Absent values are False."""

    run: str
    name: str
    slot: int
    graph: str
    address: str
    attempt: int
    input: str
    called: bool  # `input` holds all of the arguments, as self.retry() gave them
    retries: int
    crashes: int
    era: int
    token: int
    run_token: int
    guarded: bool
    cleanup: bool  # an undo step or an error handler, which a cancellation does not stop
    gates: int  # how many it has passed

    @property
    def entry(self) -> str:
        return f"{self.address} {self.run}"

    @property
    def key(self) -> str:
        """What names the step in every attempt and generation of its run."""
        return f"{self.run}:{self.address}"

    @property
    def number(self) -> int:
        """Its node's number in its graph."""
        return int(self.address.rpartition("/")[2].partition(".")[0])


def split_address(address: str) -> tuple[str, int, list[str]]:
    """Return an address's frame, its node's number, and its index in each `each` around it."""
    frame, slash, rest = address.rpartition("/")
    number, *indices = rest.split(".")
    return frame + slash, int(number), indices


class Commit(dict[str, Any]):
    """A report on a claim; lua/lib/commits.lua has the outcomes. Without one it is only news."""

    __slots__ = ("fields",)

    def __init__(self, run: str, address: str, attempt: int, **report: Any) -> None:
        super().__init__(run=run, address=address, attempt=attempt, **report)
        self.fields: values.Fields = {}

    def pack(self, text: bytes, subject: str = "The value") -> str:
        return values.pack(text, f"{self['address']}:{self['attempt']}", self.fields, subject)


class ClaimLost(BaseException):
    """The ledger has given this executor up for dead, or its claim to another."""


@dataclass
class Sweep:
    gone: Collection[str] = ()
    silent: dict[str, dict[str, Any]] = field(default_factory=dict)
    cancelling: Collection[str] = ()
    next: float | None = None  # seconds until a timer is due
    repair: bool = False  # whether it is this worker's turn


class ExecutorClient:
    """One executor's dealings with the ledger. Only one thread at a time may call `exchange`."""

    def __init__(self, link: Link, stored: values.Values, executor: str, lanes: Sequence[str]):
        self.executor = executor
        self.cancelling: Collection[str] = ()
        self.caught_up = True  # whether the last exchange left nothing waiting for it
        self.on_timer: Callable[[float], None] = lambda seconds: None
        self._link, self._values, self._lanes = link, stored, lanes
        wakeups = [keys.WAKEUP + lane for lane in ("", *lanes)]
        self._wakeup: Command = ("BZPOPMIN", *wakeups, _WAKEUP_SECONDS)
        self._epoch = 0
        self._unsure = False  # whether the ledger may hold claims that never reached us

    def register(self, about: dict[str, Any]) -> None:
        request = {
            "executor": self.executor,
            "lanes": self._lanes,
            "lease": lease() * 1000,
            "about": to_json(about).decode(),
        }
        self._link.run("register", request)

    def await_wakeup(self) -> None:
        self._link.call(*self._wakeup)

    def exchange(
        self,
        commits: Sequence[Commit],
        *,
        room: int = 0,
        quick: dict[str, bool] | str | None = None,
        streak: bool = True,
        wait: bool = False,
        woken: bool = False,
        holding: Callable[[], Iterable[str]] = tuple,
    ) -> list[Claim]:
        """Commit, then claim. With `wait`, the server first holds the request until a wake-up comes."""
        request = {"executor": self.executor, "commits": commits, "room": room}
        request |= {"quick": quick or {}, "streak": streak, "woken": woken or wait}
        before = _stores(commits) + ([self._wakeup] if wait else [])

        def attempt() -> Any:
            request["epoch"] = self._epoch
            if self._unsure:
                request["holding"] = dict.fromkeys(holding(), True)
            try:
                return self._link.run_once("exchange", request, before)
            except Unavailable:
                self._epoch += 1
                self._unsure |= room > 0
                raise

        reply = self._link.retrying(attempt)
        if reply.get("gone"):
            raise ClaimLost
        self._unsure = False
        self._values.recent = {(c["run"], k): v for c in commits for k, v in c.fields.items()}
        self.cancelling, self.caught_up = reply.get("cancelling", ()), reply["caught_up"]
        if "timer" in reply:
            self.on_timer(reply["timer"] / 1000)
        return [Claim(*claim) for claim in reply["claims"]]

    def recall(self, claim: Claim, key: str) -> bytes | None:
        """Return a checkpoint's value, if an attempt of this step has stored one."""
        value = self._link.call("HGET", keys.RUN + claim.run, _checkpoint(claim, key))
        return None if value is None else self._values.load(claim.run, value.decode())

    def checkpoint(self, claim: Claim, key: str, text: bytes) -> None:
        fields: values.Fields = {}
        value = values.pack(text, uuid.uuid4().hex, fields, f"The checkpoint {key!r}")
        request = self._fence(claim) | {"field": _checkpoint(claim, key), "value": value}
        if self._link.run("checkpoint", request, list(values.store(claim.run, fields))):
            raise ClaimLost

    def effect(self, claim: Claim, key: str, token: str, action: str, **more: Any) -> Any:
        """Move an effect's key along; lua/effect.lua has the actions and the replies."""
        request = {"effect": key, "token": token, "action": action, "keep": keys.KEEP_MS, **more}
        reply = self._link.run("effect", self._fence(claim) | request)
        if reply.get("outcome") == "stale":
            raise ClaimLost
        return reply

    def state(self, claim: Claim) -> dict[str, str]:
        """Return what the claim's flow or job has kept, with its own run's changes, as JSON."""
        saved, staged = self._link.pipeline(
            [("HGETALL", keys.STATE + claim.name), ("HGET", keys.RUN + claim.run, "staged")]
        )
        pairs = zip(saved[::2], saved[1::2], strict=True)
        return {k.decode(): v.decode() for k, v in pairs} | dict(from_json(staged or b"{}"))

    def _fence(self, claim: Claim) -> dict[str, Any]:
        return {"executor": self.executor, "entry": claim.entry, "attempt": claim.attempt}


class Leases:
    """What a worker does on behalf of its executors, and for the ledger as a whole."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def sweep(self, renew: Sequence[str]) -> Sweep:
        times = {"beat": BEAT * 1000, "lease": _USUAL_LEASE * 1000, "longer": _LONGER * 1000}
        reply = self._link.run("sweep", {"renew": renew, **times})
        silent = {name: from_json(about) for name, about in dict(reply["silent"]).items()}
        due = reply["next"] / 1000 if "next" in reply else None
        return Sweep(reply["gone"], silent, reply["cancelling"], due, reply["repair"])

    def publish_limits(self, limits: dict[str, dict[str, Any]]) -> None:
        """Have queued runs go by these limits; lua/limits.lua has their form."""
        self._link.run("limits", {"limits": limits})

    def report_death(
        self, executor: str, outcomes: Sequence[Commit], cause: str | None, *, charged: bool
    ) -> None:
        request = {"executor": executor, "commits": outcomes, "charged": charged}
        self._link.run(
            "report_death", request | ({"cause": cause} if cause else {}), _stores(outcomes)
        )


def _checkpoint(claim: Claim, key: str) -> str:
    return f"checkpoint:{claim.address}:{claim.era}:{key}"


def _stores(commits: Sequence[Commit]) -> list[Command]:
    return [command for c in commits if c.fields for command in values.store(c["run"], c.fields)]
