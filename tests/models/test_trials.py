import pytest

from duly import ask, each, flow
from duly.errors import DulyError
from duly.jobs import reports, trials
from duly.jobs.overview import overview
from duly.local.trial_command import print_comparisons
from duly.operations import attention
from support.provider import Reply

OTHER = "anthropic/claude-haiku-4-5"
flow("tried", each(flow("tried-inner", ask("Go.", model="local/tiny")).s()))


def try_out(home, model=OTHER, last=5, name="job"):
    started = trials.start(home.deployment, name, model, last)
    home.kit.settle()
    return [trials.compare(home.ledger, *pair) for pair in started.items()]


def test_a_trial_replays_recorded_inputs_checks_them_and_sends_nothing(home, provider, capsys):
    home.job("""
        hydrate = "cat news; echo >> hydrated"
        verify = { fail_pattern = "Sorry" }
        report = "out/report.md"
        on_failure = "retry"
        remember = 5
    """)
    home.write("beat/next.toml", '[next]\nafter = "job"\ncommand = "echo >> followed"')
    for news in ("one", "two", "", "three"):
        home.write("news", news)
        home.run()
        home.kit.advance(60)
    files = {
        path: path.read_text()
        for path in home.root.rglob("*")
        if path.is_file() and ".duly" not in path.parts
    }
    recorded = [request.prompt for request in provider.requests]
    provider.answer = lambda request: Reply("Sorry." if "two" in request.prompt else "Fine.")
    three, two = compared = try_out(home, last=2)
    assert sorted(x.prompt for x in provider.requests[3:]) == sorted(recorded[1:])
    assert {path: path.read_text() for path in files} == files and not home.alerts
    assert (three.recorded.output, three.recorded.models) == ("Done.", ["local/tiny"])
    assert (three.trial.output, three.trial.models, three.trial.cost_usd) == (
        "Fine.",
        [OTHER],
        0.00035,
    )
    assert (two.trial.output, two.trial.passed, two.trial.checks[0]["passed"]) == (
        "Sorry.",
        False,
        False,
    )
    print_comparisons(compared)
    lines = capsys.readouterr().out.splitlines()
    printed = " ".join(" ".join(lines).split())
    assert max(map(len, lines)) <= 162  # with no terminal to say how wide
    assert "Done. Fine." in printed and "Recorded 2 of 2 $0.00040" in printed
    assert f"Trial 1 of 2 $0.00070 $0.00035 {OTHER}" in printed
    assert [x.recorded for x in try_out(home, last=2)] == [three.recorded, two.recorded]
    [listed] = overview(home.deployment, ["job"])
    assert (listed.last_run.id, listed.state) == (three.recorded.run, "succeeded")
    assert reports.find_run(home.ledger, "job")["id"] == three.recorded.run
    assert reports.find_run(home.ledger, three.trial.run)["id"] == three.trial.run
    assert "No other model" not in printed and "were deferred" not in printed
    assert not attention._failures(home.deployment)


@pytest.mark.parametrize("name", ["job", "tried"])
def test_a_trial_of_a_flow_reaches_the_asks_of_its_child_runs(home, provider, name):
    home.jobs('[job]\nflow = "tried"')
    home.run(name, ["a", "b"])
    [pair] = try_out(home, name=name)
    assert (pair.trial.output, pair.trial.models) == (["Done."] * 2, [OTHER])
    assert [x.prompt for x in provider.requests[2:]] == [x.prompt for x in provider.requests[:2]]


@pytest.mark.parametrize(
    ("options", "model", "error"),
    [
        ("", OTHER, "no finished run"),
        ("", "judgement", "judgment"),
        ('tools = ["exec"]', OTHER, "harmless"),
    ],
)
def test_what_cannot_be_tried_is_refused_before_anything_starts(home, options, model, error):
    home.job(options)
    with pytest.raises(DulyError, match=error):
        try_out(home, model)
