"""A `hydrate` that names steps, and what such steps are given to work with."""

import json

from duly import flow, slot_time, step
from duly.jobs import samples

JOB = '[job]\ncommand = "cat"\nharmless = true\nhydrate = { a = "first", b = "second" }\n'


def sources(first, second):
    step(lambda: first, name="first")
    flow("second", step(lambda: second, name="inner").s())


def test_the_work_gets_each_output_under_its_key_and_a_sample_the_first_items(office):
    sources([1, 2, 3], 0)
    office.publish(JOB)
    assert json.loads(office.run("job").output) == {"a": [1, 2, 3], "b": 0}
    sample = office.kit.show(samples.start(office, "job", None, 2))
    assert json.loads(sample.output) == {"a": [1, 2], "b": 0}


def test_the_run_is_skipped_if_all_are_empty(office):
    sources([], " \n")
    office.publish(JOB)
    assert office.run("job").reason == "its `hydrate` steps found nothing"


def test_a_misspelt_step_is_refused_with_the_nearest_name(office):
    sources(1, 2)
    office.publish(JOB.replace("second", "secnod"))
    [problem] = office.registry.problems
    assert "line 4: job 'job': `hydrate` names 'secnod'" in problem
    assert "Did you mean 'second'?" in problem


def test_a_late_retry_sees_its_slot_in_the_jobs_zone_and_waits_as_it_is_told(office):
    seen = []

    @step(autoretry_for=(ConnectionError,), retry_backoff=1)
    def look():
        seen.append((slot_time().isoformat(), f"{office.kit.now:%H:%M}"))
        if len(seen) == 1:
            busy = ConnectionError()
            busy.retry_after = 3600
            raise busy

    flow("look", look.s())
    office.publish(
        '[job]\ncron = "0 9 * * *"\ntz = "Asia/Tokyo"\nflow = "look"', "2027-01-03T23:00Z"
    )
    office.tick("2027-01-04T00:10Z")
    office.kit.settle()
    assert seen == [("2027-01-04T09:00:00+09:00", at) for at in ("00:10", "01:10")]
