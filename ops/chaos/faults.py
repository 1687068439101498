"""What goes wrong. Each fault returns whether it found something to strike."""

import json
import re
import signal
import time
from collections import Counter
from contextlib import suppress

import redis

from deployment import SCHEDULERS, WORKERS, send

WEIGHTS = {
    "kill_executor": 20,
    "kill_worker": 4,
    "kill_host": 4,
    "freeze_host": 4,
    "freeze_executor": 6,
    "kill_scheduler": 2,
    "freeze_scheduler": 4,
    "kill_web": 1,
    "kill_redis": 1,
    "freeze_redis": 1,
    "kill_postgres": 1,
    "freeze_postgres": 1,
    "drop_wakeups": 10,
    "double_wakeups": 8,
    "drop_messages": 3,
    "double_messages": 3,
    "lose_replies": 16,
    "delay_requests": 11,
    "roll_out": 2,
}


class Faults:
    def __init__(self, deployment, rng, kinds):
        self._site, self._rng, self._kinds = deployment, rng, kinds
        self.counts = Counter()
        self.deaths = []  # each (when, the fault, the pids that it stopped)
        self.outages = []  # each (from, until)
        self._frozen = {}  # name -> (until when, its processes)

    def strike(self):
        """Inject one fault, if the one that is drawn can be. Every kind has a turn before any has two."""
        fresh = [kind for kind in self._kinds if not self.counts[kind]]
        kind = self._rng.choices(self._kinds, [WEIGHTS[kind] for kind in self._kinds])[0]
        kind = self._rng.choice(fresh) if fresh and self._rng.random() < 0.9 else kind
        with suppress(redis.RedisError):
            self.counts.update([kind] * bool(getattr(self, kind)()))

    def thaw(self, *, everything=False):
        for name, (until, processes) in list(self._frozen.items()):
            if everything or time.monotonic() > until:
                send(processes, signal.SIGCONT)
                del self._frozen[name]

    def _executors(self):
        """Return the worker, pid and number of claims of each executor whose worker is awake."""
        client, found = self._site.redis, []
        pids = {self._site.running[name].pid: name for name in WORKERS if name not in self._frozen}
        for executor in client.zrange("duly:leases", 0, -1):
            about = json.loads(client.hget(f"duly:executor:{executor}", "about") or "{}")
            if name := pids.get(about.get("worker_pid")):
                found.append((name, about["pid"], client.scard(f"duly:claims:{executor}")))
        return found

    def _busy(self, executors):
        """Choose one, and most likely one with a step in hand."""
        weights = [min(claims, 2) + 0.02 for *_, claims in executors]
        return self._rng.choices(executors, weights)[0] if executors else (None, None, 0)

    def _worker(self):
        """Choose a worker, as long as that leaves another to take over."""
        executors = self._executors()
        return self._busy(executors)[0] if len({name for name, *_ in executors}) > 1 else None

    def _executor(self):
        name, pid, _ = self._busy(self._executors())
        return (
            [process for process in self._site.family(name) if process.pid == pid] if name else []
        )

    def _died(self, kind, processes):
        self.deaths.append((time.monotonic(), kind, {process.pid for process in processes}))

    def _freeze(self, name, processes, least, most):
        if name in self._frozen or not processes:
            return False
        send(processes, signal.SIGSTOP)
        self._frozen[name] = (time.monotonic() + self._rng.uniform(least, most), processes)
        return True

    def _kill(self, name):
        family = self._site.family(name)
        send(family, signal.SIGSTOP)  # so that none can tidy up after another
        send(family, signal.SIGKILL)
        self._site.running[name].wait()
        self._frozen.pop(name, None)
        self._site.replace(name)
        return True

    def kill_executor(self):
        self._died("kill_executor", chosen := self._executor())
        send(chosen, signal.SIGKILL)
        return chosen

    def kill_worker(self):
        if name := self._worker():
            self._died("kill_worker", self._site.family(name))
            self._site.running[name].kill()
            self._site.replace(name)
        return name

    def kill_host(self):
        if name := self._worker():
            self._died("kill_host", self._site.family(name))
        return name and self._kill(name)

    def freeze_host(self):
        if name := self._worker():
            self._died("freeze_host", family := self._site.family(name))
        return name and self._freeze(name, family, 3.8, 5)

    def freeze_executor(self):
        chosen = self._executor()
        return chosen and self._freeze(chosen[0].pid, chosen, 0.2, 1.5)

    def kill_scheduler(self):
        return self._kill(self._rng.choice(SCHEDULERS))

    def freeze_scheduler(self):
        name = self._rng.choice(SCHEDULERS)
        return self._freeze(name, self._site.family(name), 1, 6)

    def kill_web(self):
        return self._kill("web")

    def kill_redis(self):
        began, client = time.monotonic(), self._site.redis
        self._kill("redis")
        while time.monotonic() < began + 60:
            time.sleep(0.05)
            self.thaw()
            with suppress(redis.RedisError):
                client.dbsize()
                break
        self.outages.append((began, time.monotonic()))
        return True

    def freeze_redis(self):
        if frozen := self._freeze("redis", self._site.family("redis"), 1, 4):
            self.outages.append((time.monotonic(), self._frozen["redis"][0]))
        return frozen

    def kill_postgres(self):
        self._frozen.pop("postgres", None)
        self._site.postgres.kill()
        self._site.postgres.start()
        return True

    def freeze_postgres(self):
        return self._freeze("postgres", self._site.postgres.processes(), 1, 8)

    def drop_wakeups(self):
        """A wake-up is there only while no executor is idle, so this tries for a moment."""
        client = self._site.redis
        for _ in range(20):
            wakeups = [
                f"duly:wakeup:{ready_queue}" for ready_queue in client.zrange("duly:ready", 0, -1)
            ]
            if wakeups and client.delete(*wakeups):
                return True
        return False

    def double_wakeups(self):
        client = self._site.redis
        executors = client.zrange("duly:leases", 0, -1)
        ready_queues = {
            ready_queue
            for x in executors[:4]
            for ready_queue in client.zrange(f"duly:serves:{x}", 0, -1)
        }
        with client.pipeline(transaction=False) as pipeline:
            for ready_queue in ready_queues:
                pipeline.zadd(f"duly:wakeup:{ready_queue}", {"ready": 0})
            return pipeline.execute()

    def _intercept(self):
        """Take the next message from the broker's queue, in competition with the workers."""
        return self._site.redis.brpop(["celery"], 0.3)

    def drop_messages(self):
        return self._intercept()

    def double_messages(self):
        message = self._intercept()
        return message and self._site.redis.lpush("celery", message[1], message[1])

    def lose_replies(self):
        self._site.proxy.replies_to_lose += self._rng.randint(1, 8)
        return True

    def delay_requests(self):
        self._site.proxy.requests_to_delay += self._rng.randint(1, 8)
        return True

    def roll_out(self):
        """Change a flow's graph, and replace one worker and one scheduler. The others keep old code."""
        worker, scheduler = self._worker(), self._rng.choice(SCHEDULERS)
        if not worker or scheduler in self._frozen:
            return False
        source = self._site.root / "flows/load.py"
        release = f"RELEASE = {self.counts['roll_out'] + 1}"
        draft = source.with_name(".draft")
        draft.write_text(re.sub(r"RELEASE = \d+", release, source.read_text()))
        draft.rename(source)
        for name in (worker, scheduler):
            self._site.running[name].terminate()
            self._site.replace(name)
        return True
