"""Restarting a child process, with backoff."""

from types import SimpleNamespace

from duly import supervisor
from duly.graph.retries import RetryPolicy


def test_quick_deaths_double_the_delay_up_to_its_limit_and_a_long_life_resets_it(monkeypatch):
    clock, starts = SimpleNamespace(now=0.0, alive=False), []
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def start():
        starts.append(clock.now)
        return SimpleNamespace(poll=lambda: None if clock.alive else 1)

    def run_until(end):
        while clock.now < end:
            child.keep_running()
            child.keep_running()  # which notices a death at the instant of the start
            clock.now += 0.25

    child = supervisor.Supervised(start, RetryPolicy(0.25, max_delay=2).delay)
    run_until(6)
    assert (starts, child.failed_starts) == ([0, 0.25, 0.75, 1.75, 3.75, 5.75], 6)
    clock.alive = True
    run_until(60)
    clock.alive = False
    assert child.keep_running() == 1
    assert (starts[6:], child.failed_starts) == ([7.75, 60], 0)
