"""What becomes of a group's other members when one has no result."""

import pytest
from celery import chord, group
from celery.exceptions import Ignore, TaskRevokedError

from duly import each, flow, step


@pytest.fixture
def done():
    return []


@pytest.fixture
def broken():
    return [0]


@pytest.fixture
def work(task, done, broken):
    @task
    def work(number):
        if number in broken:
            raise ValueError(number)
        if number == "ignore":
            raise Ignore
        done.append(number)
        return number

    return work


@pytest.mark.parametrize("size", [3, 80])  # a large group starts its members bit by bit
def test_the_other_members_run_and_the_failure_is_the_runs(kit, work, done, size):
    with pytest.raises(ValueError, match="0"):
        flow("f", group(work.s(n) | work.s() for n in range(size))).delay().get()
    assert sorted(done) == sorted([*range(1, size)] * 2)


def test_a_group_of_steps_still_stops_at_once(kit, work, done):
    assert kit.run(flow("f", group(step(work.run).s(n) for n in range(3)))).state == "failed"
    assert done == []


def test_a_failure_stops_only_what_needs_its_result(kit, work, done):
    inner = chord([work.s(0), work.s(1)], work.si("inner body"))
    run = kit.run(flow("f", chord([inner, work.s(2) | work.si(3)], work.si("body"))))
    assert (run.state, sorted(done)) == ("failed", [1, 2, 3])


def test_the_other_chunks_run(kit, work, done):
    assert kit.run(flow("f", work.chunks([(n,) for n in range(6)], 2))).state == "failed"
    assert sorted(done) == [2, 3, 4, 5]


def test_each_failed_member_has_its_errback_called_and_then_the_bodys(
    kit, app, task, work, done, broken
):
    @task
    def report(request, error, traceback):
        done.append(f"{request.args} {error}")

    @task
    def look_up(task_id):
        done.append(f"by id {app.AsyncResult(task_id).result}")

    broken.append(2)
    header = [work.s(n).set(link_error=[report.s(), look_up.s()]) for n in range(4)]
    run = kit.run(flow("f", chord(header, work.s().on_error(work.si("tidy")))))
    assert (done[:2], done[-1]) == ([1, 3], "tidy")
    assert sorted(done[2:-1]) == ["[0] 0", "[2] 2", "by id 0", "by id 2"]
    assert [row.state for row in run.steps if row.name == report.name] == ["succeeded"] * 2


def test_a_retry_of_the_run_repeats_only_the_failed_members(kit, work, done, broken):
    run = kit.run(flow("f", group(work.s(n) for n in range(3)) | work.s()))
    broken.clear()
    assert kit.retry(run).output == [0, 1, 2]
    assert done == [1, 2, 0, [0, 1, 2]]


def test_an_ignored_member_skips_the_body_and_a_failure_outweighs_it(kit, work, done):
    run = kit.run(flow("f", chord([work.s("ignore"), work.s(1)], work.s())))
    assert (run.state, done) == ("skipped", [1])
    assert kit.run(flow("g", group(work.s("ignore"), work.s(0)))).state == "failed"


def test_an_expired_member_leaves_the_others(kit, work, done):
    late = work.s(1).set(countdown=60, expires=5)
    with pytest.raises(TaskRevokedError, match="expired"):
        flow("f", group(late, work.s(2).set(countdown=90))).delay().get()
    assert done == [2]


def test_an_each_that_keeps_errors_takes_the_failure_of_a_group_inside_it(kit, work):
    run = kit.run(flow("f", each(group(work.s(), work.si(5)), errors="keep")), [0, 1])
    assert run.output == [{"error": "ValueError", "message": "0"}, [1, 5]]
