"""`celery beat` itself, on real processes."""

import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from redbeat import RedBeatSchedulerEntry

from duly.schedule.scheduler import LOCK_SECONDS
from support import alive, kill_family, until

TICK = '[tick]\nevery = "1s"\ncatch_up = "all"\noverlap = "queue"\ncommand = "echo $DULY_SLOT >> ticks"\n'


def more_slots(site, count=2):
    wanted = len(site.runs("tick")) + count
    until(lambda: len(site.runs("tick")) >= wanted)


def test_no_slot_is_lost_or_doubled_while_schedulers_freeze_lose_the_lock_and_die(site):
    site.write("beat/jobs.toml", TICK)
    site.worker()
    first = site.beat()
    more_slots(site)
    second, third = site.beat(), site.beat()
    first.send_signal(signal.SIGSTOP)
    more_slots(site)  # a standby has taken over
    first.send_signal(signal.SIGCONT)
    for _ in range(10):  # every scheduler now believes at some point that it leads
        site.ledger.connection.call("DEL", "redbeat::lock")
        time.sleep(0.3)
    second.kill(), third.kill()
    time.sleep(LOCK_SECONDS)
    more_slots(site)
    assert first.poll() is None
    first.terminate()
    assert first.wait(30) == 0
    slots = [site.wait(run.id).slot for run in site.runs("tick")]
    assert [int(slot.timestamp() - slots[0].timestamp()) for slot in slots] == list(
        range(len(slots))
    )
    assert (site.root / "ticks").read_text().split() == [slot.isoformat() for slot in slots]


def test_jobs_in_files_and_in_code_come_back_when_redis_loses_its_data(site):
    site.write("beat/jobs.toml", TICK)
    site.flows(
        'main = flow("main", step(lambda: str(current_run().slot), name="when").s(), cron="* * * * * *")'
    )
    site.worker(), site.beat()
    until(lambda: site.runs("tick") and site.runs("main"))
    site.ledger.connection.call("FLUSHALL")
    [run, *_] = until(
        lambda: site.runs("tick") and [x for x in site.runs("main") if x.state == "succeeded"]
    )
    assert run.output == str(run.slot)


def test_entries_are_redbeats_own_and_one_that_is_corrupt_stops_no_other(site):
    site.write("beat/jobs.toml", TICK)
    site.ledger.connection.pipeline(
        [
            ("HSET", "redbeat:junk", "definition", "{"),
            ("ZADD", "redbeat::schedule", 1, "redbeat:junk"),
        ]
    )
    site.beat()
    more_slots(site)
    definition = site.ledger.connection.call("HGET", "redbeat:tick", "definition")
    assert RedBeatSchedulerEntry.decode_definition(definition)["name"] == "tick"


def test_edits_apply_to_a_running_scheduler_and_a_broken_one_is_reported_with_its_line(site):
    beat = site.beat()
    until(site.ledger.history.beat_is_running)
    site.duly("add", "tick", "--schedule", "1s", "--command", "true")
    more_slots(site)
    site.write("beat/jobs.toml", "[tick]\nevery = 1s")
    until(lambda: "beat/jobs.toml is not valid TOML" in beat.log.read_text())
    assert "line 2" in beat.log.read_text()
    more_slots(site)
    site.write("beat/jobs.toml", "")
    until(lambda: not site.ledger.jobs.cursors(["tick"]))


def test_an_interrupted_command_counts_as_a_failure_and_follows_its_policy(site):
    line = "test -e started || { touch started; sleep 600; }"
    site.write("policies/failure.toml", "[on_failure.again]\ntries = 2\ndelay = 0")
    site.write(
        "beat/jobs.toml",
        f"[once]\ncommand = '{line}'\n[twice]\ncommand = '{line}'\non_failure = 'again'",
    )
    worker = site.worker()
    for name, state, attempts in (("once", "failed", 1), ("twice", "succeeded", 2)):
        run = site.call(name)
        until((site.root / "started").exists)
        kill_family(worker)
        worker = site.worker()
        step, _report = site.wait(run, state).steps
        assert (step.attempts, "It may have acted" in step.history[0].error) == (attempts, True)
        (site.root / "started").unlink()


def test_a_timeout_has_stopped_a_commands_children_by_the_time_its_run_ends(site):
    site.write(
        "beat/jobs.toml",
        """[job]\ntimeout = "1s"\ncommand = "bash -c 'sleep 600 & echo $! > pid; wait'" """,
    )
    site.worker()
    assert "time limit of 1s" in site.wait(site.call("job"), "failed").error
    assert not alive((site.root / "pid").read_text())


def test_events_reach_the_log_files_and_the_dead_man_url_is_pinged_only_with_a_worker(site):
    pings = []

    class Receiver(BaseHTTPRequestHandler):
        def do_GET(self):
            pings.append(self.path)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        site.env["no_proxy"] = "127.0.0.1"
        site.write(".env", f"PING=http://127.0.0.1:{receiver.server_port}/abc")
        site.write("policies/watch.toml", 'watchdog = { ping = "${PING}", every = "1s" }')
        site.write(
            "beat/jobs.toml",
            '[tick]\nevery = "1s"\ncommand = "echo two >&2; echo lines >&2; exit 4"',
        )
        site.beat()
        more_slots(site)
        assert pings == []
        site.worker()
        until(lambda: "/abc" in pings)
        receiver.shutdown()
    failures = site.root / ".duly/logs/failures.log"
    line = until(lambda: failures.exists() and failures.read_text()).splitlines()[0]
    assert " job=tick event=failed run=tick@" in line
    assert line.endswith('error="CommandFailed: The command exited with status 4: lines"')
    assert "event=started" in (site.root / ".duly/logs/events.log").read_text()


def test_a_service_that_fails_to_start_does_not_start_the_others_again(site):
    site.write("beat/jobs.toml", TICK)
    site.flows("""
        from duly.errors import Unavailable
        from duly.schedule.services import SchedulerService, scheduler_services

        class Sound(SchedulerService):
            def start(self):
                with open("starts", "a") as file:
                    file.write("started\\n")

        class Flaky(SchedulerService):
            failures = [Unavailable("not yet")]

            def start(self):
                if self.failures:
                    raise self.failures.pop()

        scheduler_services.items.extend([Sound, Flaky])
    """)
    site.beat()
    more_slots(site, 1)
    assert (site.root / "starts").read_text() == "started\n"


def test_the_scheduler_tells_that_no_worker_runs_and_a_worker_that_no_scheduler_does(site):
    def heard(words):
        return (path := site.root / "heard").exists() and words in path.read_text()

    site.write("policies/me.toml", 'channels.me = { command = "cat >> heard", own = true }')
    site.write("policies/watch.toml", 'watchdog.late_after = "2s"')
    site.write("beat/jobs.toml", '[tick]\nevery = "1s"\ncommand = "true"')
    beat = site.beat()
    until(lambda: heard("tick: it is overdue: no worker is running"))
    assert site.json("status", status=1)["troubles"][0]["state"] == "overdue"
    site.worker()
    until(lambda: heard("tick: it works again"))
    beat.kill()
    until(lambda: heard("tick: it is overdue: no scheduler is running"))


def test_a_worker_that_is_stopping_raises_no_alert_that_it_could_not_send(site):
    site.write("policies/watch.toml", 'watchdog.late_after = "1s"')
    site.write("beat/jobs.toml", f"{TICK}\n[long]\ncommand = 'touch started; sleep 600'")
    worker, beat = site.worker(), site.beat()
    site.call("long")
    until(lambda: (site.root / "started").exists() and site.runs("tick"))
    worker.terminate(), beat.terminate()
    beat.wait(30)
    time.sleep(3.5)  # a worker would have stood in by now
    assert not [x for x in site.json("inbox") if "no scheduler" in str(x)]
    kill_family(worker)
