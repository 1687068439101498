"""The parsers that duly has of its own give an answer or a clear refusal, whatever they are fed."""

import tomllib
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

from hypothesis import example, given, settings
from hypothesis import strategies as st

from duly.config import cron, durations, files
from duly.errors import DefinitionError, InvalidValue, UsageError
from duly.graph import semaphores
from duly.importers import crontab
from duly.importers.agents.openclaw import jobs as openclaw
from duly.jobs import toml_text
from duly.jobs.policy import JobPolicy
from duly.ledger import address

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def soup(*pieces, most=12):
    """Text that is mostly made of a grammar's own tokens, and so gets past its first check."""
    token = st.one_of(*[st.sampled_from(pieces)] * 5, st.text(max_size=2))
    return st.lists(token, max_size=most).map("".join)


FIELD = st.one_of(
    st.sampled_from(["*", "1", "*/5", "0-6", "2,4"]),
    soup(*"0179*/-,#L~?", "sun", "jan", "31", "²", "9" * 5000, most=4),
)
CRON = st.lists(FIELD, min_size=5, max_size=6).map(" ".join)
AWKWARD = soup(*"\"'\\#[]{}=\n\r\t .", '"""', "'''", "\x7f", "a")
VALUES = st.recursive(
    AWKWARD | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=5,
)


@quick
@given(soup(*"019.wdhms -", "ms", "e9", "٣", "9" * 400) | st.floats() | st.integers())
@example(10**400)
def test_a_length_of_time_is_in_range_or_refused(value):
    with suppress(ValueError):
        assert 0 <= durations.seconds(value) <= durations.CENTURY


@quick
@given(st.integers(0, durations.CENTURY) | st.floats(0, 100_000))
@example(1e-5)
def test_a_length_of_time_reads_back_as_it_is_written(total):
    assert abs(durations.seconds(durations.in_words(total)) - total) <= 0.051


@quick
@given(CRON, st.sampled_from(["UTC", "Australia/Lord_Howe", "America/Santiago"]))
def test_a_cron_expression_is_refused_or_gives_times_in_order(text, zone):
    try:
        text = cron.check(text)
    except ValueError:
        return
    assert cron.in_words(text)
    times = list(islice(cron.instants(text, ZoneInfo(zone), 1_806_800_000), 5))
    assert times
    assert all(one <= other for one, other in pairwise(times))


@quick
@given(st.dictionaries(AWKWARD, st.dictionaries(AWKWARD, VALUES, max_size=3), max_size=3), AWKWARD)
def test_tables_read_back_as_written_and_split_into_their_statements(tables, note):
    text = "".join(toml_text.table_text(name, x, [note]) + "\n" for name, x in tables.items())
    assert tomllib.loads(text) == tables
    found = list(toml_text.statements(text))
    assert "".join(statement.text for statement in found) == (text or "\n")
    paths = [path for name, x in tables.items() for path in [(name,), *((name, key) for key in x)]]
    assert [statement.path for statement in found if statement.path] == paths


@quick
@given(soup(*"\"'\\#[]{}=\n.", "a", "1", "a = ", "2027-02-30"))
@example("a = " + "[" * 5000)
@example("a = " + "9" * 5000)
def test_a_toml_file_is_read_or_refused_by_name(text):
    try:
        files.parse_toml(text, "beat/x.toml")
    except DefinitionError as error:
        assert "beat/x.toml" in str(error)


@quick
@given(
    st.lists(
        CRON.flatmap(lambda x: soup(*"%\\ #=\t/.", "cd ", "a", "\0").map(f"{x} ".__add__)),
        max_size=3,
    ),
    soup(*"=\"' #\n", "CRON_TZ", "HOME", "@daily ", "a"),
    st.booleans(),
)
def test_every_line_of_a_crontab_becomes_a_job_or_has_a_reason(jobs, rest, system):
    text = "\n".join([rest, *jobs])
    found = list(crontab.entries(text, system=system, user="me", tz="UTC"))
    assert len(found) == len(list(crontab.lines(text)))
    assert all(entry.reason or entry.options["command"].strip() for entry in found)


@quick
@given(
    st.dictionaries(
        st.sampled_from(sorted(JobPolicy.with_plugins().model_fields)),
        VALUES | CRON | st.sampled_from(["1s", "UTC", "0001-01-01T00:00", "9999-12-31T23:59", "/"]),
        max_size=3,
    )
)
def test_a_job_s_options_give_a_job_that_can_be_listed_or_a_refusal(options):
    try:
        policy = JobPolicy.parse({"command": "true"} | options, "job")
    except DefinitionError as error:
        assert str(error).startswith("job: ")
    else:
        assert policy.in_words()


@quick
@given(soup(*"{}.:!>0", "a", "b", "{a", "{a.b}", "{a.0:", "d", "9" * 12))
@example("{a.b:9999999999999}")
def test_a_key_s_template_is_filled_or_refused(template):
    with suppress(InvalidValue):
        assert len(semaphores.fill(template, {"a": {"b": 1, "0": [None]}})) < 10_000


@quick
@given(
    st.sampled_from(["redis", "rediss", "unix", "redis+sentinel", ""]),
    soup(*":/?&=,[]%.", "h", "6379", "99999", "db=", "replicas=", "::1", "²"),
)
def test_a_url_is_read_or_refused_without_its_password(scheme, rest):
    try:
        found = address.parse(f"{scheme}://:hunter2-hunter2@{rest}")
    except UsageError as error:
        assert "hunter2" not in str(error)
    else:
        assert found.hosts or found.socket
        assert "hunter2" not in repr(found)


def some_of(*keys, values):
    return st.dictionaries(st.sampled_from(keys), values, max_size=3)


LOOSE = VALUES | st.sampled_from([None, 1e300, "UTC", "Mars/Olympus", "0001-01-01T00:00+14:00"])


@quick
@given(
    some_of("expr", "tz", "staggerMs", "everyMs", "anchorMs", "at", values=CRON | LOOSE),
    some_of("kind", "model", "timeoutSeconds", "argv", "env", "toolsAllow", "to", values=LOOSE),
    some_of("id", "name", "delivery", "failureAlert", "sessionTarget", "trigger", values=LOOSE),
)
def test_every_job_of_an_openclaw_store_becomes_a_job_or_has_a_reason(schedule, payload, rest):
    job = {"schedule": schedule, "payload": {"message": "Go."} | payload} | rest
    (entry,), _ = openclaw.read([job], Path("/nowhere/cron/jobs.json"), "UTC", False)
    assert entry.reason or entry.options
