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


WORKLOADS = {
    "chain": Workload("chain"),
    "slow-disk": Workload("chain", share=0.7, settings="slow=disk", fsyncs=ALWAYS),
    "far": Workload("chain", share=0.2, settings="slow=network", fsyncs=ALWAYS, celery_only=True),
    "single": Workload("single", share=1.5, celery_only=True),
    "latency": Workload("latency", 300),
    "fanout-1000": Workload("fanout", 1000),
    "fanout-10000": Workload("fanout", 10_000),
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
    Row("chain", "Three-step chains a second", "runs_per_s", 3),
    Row("slow-disk", "Chains a second, 1 ms added to each fsync", "runs_per_s", 2),
    Row("far", "Chains a second, 1 ms away from Redis", "runs_per_s", None),
    Row("single", "One-step runs a second", "runs_per_s", 2),
    Row("latency", "Trigger to result, p50, ms", "p50_ms", 2),
    Row("latency", "Trigger to result, p99, ms", "p99_ms", 2),
    Row("fanout-1000", "Fan-out of 1,000, s", "seconds", 10),
    Row("fanout-10000", "Fan-out of 10,000, s", "seconds", 10),
    Row("long", "A chain of 1,000 steps, s", "seconds", 5),
    Row("100kb", "Chains a second with 100 kB values", "runs_per_s", 2),
    Row("5mb", "Chains a second with 5 MB values", "runs_per_s", 2),
    Row("crash", "`kill -9` to result, s", "seconds", None),
    Row("function", "Three-step function flows a second", "runs_per_s", 5),
    Row("loop-1000", "A loop of 1,000 calls, s", "seconds", None),
    Row("loop-10000", "A loop of 10,000 calls, s", "seconds", None),
    Row("waits-1000", "A loop of 1,000 calls and sleeps of 1 ms, s", "seconds", None),
    Row("waits-10000", "A loop of 10,000 calls and sleeps of 1 ms, s", "seconds", None),
)
PEERS = {
    "duly": Peer("duly", 10_000, "workers=1", {"function": "form=function"}, has_fsync=True),
    "celery": Peer(
        "Celery",
        2000,
        "workers=2 pool=solo",
        {
            # On its defaults Celery redelivers after an hour. This is Temporal's timeout for a step.
            "crash": "visibility=10 throttle=1",
            # While workers wait for a disk, more of them get more done.
            "slow-disk": "workers=8",
        },
        has_fsync=True,
        skips=("far",),  # slow.c would also hold up the sends for which Celery awaits no reply
    ),
    "dbos": Peer(
        "DBOS",
        1500,
        "",
        {"latency": "workers=1 poll=0.001", "fanout": "fanout=steps", "crash": "restart=yes"},
    ),
    "temporal": Peer(
        "Temporal",
        400,
        "workers=1 activities=local",
        {"crash": "activities=regular"},
        skips=("slow-disk",),  # a Go program makes its system calls past the preloaded library
    ),
    "prefect": Peer("Prefect", 30, "workers=1", skips=("crash", "fanout-10000"), repeats=1),
    "floor": Peer(
        "Floor",
        10_000,
        "workers=2",
        {"slow-disk": "workers=8", "far": "workers=8"},
        has_fsync=True,
        skips=("crash",),
        repeats=1,
    ),
}
