"""The fixture that users get: the same engine over fakeredis."""

from datetime import timedelta

from duly import approval, current_run, each, flow, sleep, step, wait_for


@step
def sign_up(email: str) -> str:
    return email


@step(autoretry_for=(ConnectionError,), max_retries=3, retry_backoff=600, lock="mail")
def remind(email: str) -> str:
    raise AssertionError("a test must never reach the real mail server")


def test_a_month_of_sleep_and_three_retries_need_no_server_and_no_waiting(duly_kit):
    def flaky(email):
        if current_run().attempt <= 3:
            raise ConnectionError
        return f"reminded {email}"

    duly_kit.replace(remind, flaky)
    began = duly_kit.now
    run = duly_kit.run(flow("trial", sign_up.s() | sleep("30d") | remind.s()), "a@example.com")
    assert (run.output, run.steps[-1].attempts) == ("reminded a@example.com", 4)
    assert duly_kit.now - began >= timedelta(days=30)


def test_fans_events_and_approvals_work_there_too(duly_kit):
    run = duly_kit.run(flow("all", each(sign_up.s()) | approval() | wait_for("go")), ["a", "b"])
    assert duly_kit.approve(run).reason == "waiting for the event go"
    duly_kit.emit("go", [])
    assert duly_kit.show(run).output == []
