"""What the comparison measures: its rows with their targets, and each system's best settings."""

from dataclasses import dataclass, field

BOTH, ALWAYS = ("everysec", "always"), ("always",)
FUNCTIONS = ("duly", "dbos")  # whose peer files have workflows that are functions


@dataclass(frozen=True)
class Workload:
    kind: str  # a function of workloads.py
    size: int = 0  # if it is the same for every system
    share: float = 1  # otherwise, the runs as a share of the system's `chains`
    settings: str = ""
    fsyncs: tuple[str, ...] = BOTH
    celery_only: bool = False  # its target is set against stock Celery
    only: tuple[str, ...] = ()  # the systems that take part, if not all do


@dataclass(frozen=True)
class Row:
    workload: str
    title: str
    figure: str
    target: float | None  # how many times better than the best peer duly is meant to be

    @property
    def is_rate(self) -> bool:
        """Whether more is better."""
        return self.figure == "runs_per_s"


@dataclass(frozen=True)
class Peer:
    """`settings` hold for every workload, and `tuning` adds the best ones for a workload or its kind."""

    title: str
    chains: int  # enough for five seconds on two cores
    settings: str
    tuning: dict[str, str] = field(default_factory=dict)
    has_fsync: bool = False  # one without the option syncs every commit
    skips: tuple[str, ...] = ()
    repeats: int | None = None  # fewer, for one that decides no lead


WAITS = {"1ms": (0.001, 0.25), "5ms": (0.005, 0.25), "50ms": (0.05, 0)}  # seconds, and `share`
WORKLOADS = {
    **{
        name: Workload("orders", 0 if share else 700, share, f"wait={wait}", ALWAYS)
        for name, (wait, share) in WAITS.items()
    },
    "blocking": Workload("blocking", 3000, fsyncs=ALWAYS),
    "burning": Workload("burning", 400, fsyncs=ALWAYS),
    "chain": Workload("chain"),
    "slow-disk": Workload("chain", share=0.7, settings="slow=disk", fsyncs=ALWAYS),
    "slow-disk-16": Workload("chain", share=0.7, settings="slow=disk clients=16", fsyncs=ALWAYS),
    "slow-disk-bulk": Workload("chain", settings="slow=disk clients=16", fsyncs=ALWAYS),
    "far": Workload("chain", share=0.3, settings="slow=network", fsyncs=ALWAYS),
    "single": Workload("single", share=1.5, celery_only=True),
    "latency": Workload("latency", 300),
    "fanout-10000": Workload("fanout", 10_000),
    "each-10000": Workload("fanout", 10_000, only=("duly",)),
    "long": Workload("long", 1, celery_only=True),
    "100kb": Workload("chain", share=0.08, settings="kb=100", celery_only=True),
    "5mb": Workload("chain", 16, settings="kb=5000", celery_only=True),
    "crash": Workload("crash", 1, fsyncs=ALWAYS),
    "function": Workload("chain", fsyncs=ALWAYS, only=FUNCTIONS),
    "loop-1000": Workload("loop", 1000, fsyncs=ALWAYS, only=FUNCTIONS),
    "loop-10000": Workload("loop", 10_000, fsyncs=ALWAYS, only=FUNCTIONS),
    "waits-1000": Workload("loop", 1000, settings="wait=0.001", fsyncs=ALWAYS, only=FUNCTIONS),
    "waits-10000": Workload("loop", 10_000, settings="wait=0.001", fsyncs=ALWAYS, only=FUNCTIONS),
}
ROWS = (
    Row("1ms", "Orders a second, each step waiting 1 ms", "runs_per_s", 3),
    Row("5ms", "Orders a second, each step waiting 5 ms", "runs_per_s", 3),
    Row("50ms", "Orders a second, each step waiting 50 ms", "runs_per_s", 1),
    Row("blocking", "Blocking calls of 200 ms a second, 200 at once", "runs_per_s", 1.5),
    Row("burning", "Steps of 20 ms of CPU a second", "runs_per_s", 1),
    Row("chain", "Chains of three empty steps a second", "runs_per_s", 10),
    Row("slow-disk", "The same, 1 ms added to each fsync", "runs_per_s", 3),
    Row("slow-disk-16", "The same, from 16 clients", "runs_per_s", 8),
    Row("slow-disk-bulk", "The same, duly by delay_many", "runs_per_s", 8),
    Row("far", "Chains a second, 1 ms from the server", "runs_per_s", 3),
    Row("chain", "Server CPU for a step of a chain, µs", "server_us_a_step", None),
    Row("single", "One-step runs a second", "runs_per_s", 2),
    Row("latency", "Trigger to result, p50, ms", "p50_ms", 5),
    Row("latency", "Trigger to result, p99, ms", "p99_ms", 2),
    Row("fanout-10000", "A chord of 10,000, s", "seconds", 20),
    Row("each-10000", "The same work as an each, s", "seconds", None),
    Row("long", "A chain of 1,000 steps, s", "seconds", 5),
    Row("100kb", "Chains a second with 100 kB values", "runs_per_s", 2),
    Row("5mb", "Chains a second with 5 MB values", "runs_per_s", 2),
    Row("crash", "`kill -9` to result, s", "seconds", 1),
    Row("function", "Three-step function flows a second", "runs_per_s", 5),
    Row("loop-1000", "A loop of 1,000 calls, s", "seconds", None),
    Row("loop-10000", "A loop of 10,000 calls, s", "seconds", None),
    Row("waits-1000", "A loop of 1,000 calls and sleeps of 1 ms, s", "seconds", None),
    Row("waits-10000", "A loop of 10,000 calls and sleeps of 1 ms, s", "seconds", None),
)
SLOW = ("slow-disk", "slow-disk-16", "slow-disk-bulk", "far")
EVERYDAY = (*WAITS, "blocking", "burning")
PREFORK = "workers=1 pool=prefork concurrency="
PEERS = {
    "duly": Peer(
        "duly",
        10_000,
        "workers=1",
        {
            "function": "form=function",
            "each-10000": "fanout=each",
            "slow-disk-bulk": "bulk=yes clients=1",
        },
        has_fsync=True,
    ),
    "celery": Peer(
        "Celery",
        2000,
        "workers=2 pool=solo",
        {
            # On its defaults Celery redelivers after an hour. This is Temporal's timeout for a step.
            "crash": "visibility=10 throttle=1",
            # While workers wait for a disk, more of them get more done.
            **dict.fromkeys(SLOW, "workers=8"),
            "orders": PREFORK + "16",
            "burning": PREFORK + "2",
            "blocking": "workers=1 pool=threads concurrency=200",
        },
        has_fsync=True,
    ),
    "dbos": Peer(
        "DBOS",
        1500,
        "",
        {
            "latency": "workers=1 poll=0.001",
            "fanout": "fanout=steps",
            "crash": "restart=yes",
            "50ms": "concurrency=8",  # 16 at once, as for the others
            "blocking": "concurrency=100",
        },
    ),
    "temporal": Peer(
        "Temporal",
        400,
        "workers=1 activities=local",
        {"crash": "activities=regular"},
        skips=(*EVERYDAY, *SLOW),  # a Go program makes its system calls past the preloaded library
    ),
    "prefect": Peer(
        "Prefect", 30, "workers=1", skips=("crash", "fanout-10000", *EVERYDAY, *SLOW[1:]), repeats=1
    ),
    "floor": Peer(
        "Floor",
        10_000,
        "workers=2",
        {"slow-disk": "workers=8", "far": "workers=8"},
        has_fsync=True,
        skips=("crash", *EVERYDAY, *SLOW[1:3]),
        repeats=1,
    ),
}
