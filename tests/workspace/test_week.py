"""The whole root workspace through a bad week, with its real work, on the fast clock."""

from collections import Counter
from datetime import datetime, timedelta
from itertools import takewhile
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from duly.budgets import costs
from duly.delivery import alerts
from duly.hooks import cutover
from duly.jobs import overview, scheduling
from duly.jobs.publisher import Publisher
from duly.operations import inbox
from duly.schedule.entries import Entries
from duly.simulate.simulation import Scenario, simulate
from support.provider import Failure

HOME = ZoneInfo("America/Los_Angeles")
MONDAY = datetime(2027, 2, 1, 0, 1, tzinfo=HOME)
END = MONDAY + timedelta(days=6, hours=23)
OUTAGE = MONDAY + timedelta(days=1, hours=5), MONDAY + timedelta(days=1, hours=11)
PRICES = {"data": 1, "bulk": 2, "judgment": 5}
CALL = {"recording_id": 7, "title": "Renewal", "transcript": []}
BUILD = {"branch": "main", "status": "failed", "finished_at": MONDAY.isoformat()}


def furnish(world):
    """Give every source something for each day."""
    for day in (MONDAY + timedelta(n) for n in range(7)):
        for subject in ("Invoice overdue", "Weekly tips"):
            yield (
                day + timedelta(hours=4),
                lambda s=f"{subject} {day:%a}": world.imap.receive(s, world.kit.now),
            )
        yield (
            day + timedelta(hours=15),
            lambda n=f"{day:%a}": world.write(f"transcripts/{n}.md", "Talk.", world.kit.now),
        )
    world.calendar("SUMMARY:Stand-up\nDTSTART:20270104T170000Z\nRRULE:FREQ=DAILY")
    world.write("contacts.csv", "name,email\nBo,bo@example.com")
    for name in ("blocks.txt", "stars.txt"):
        world.write(name, "\n".join(f"{name} {n}" for n in range(200)))
    for path in ("/r/one.rss", "/r/two.rss", "/rival.rss", "/blog.rss"):
        world.feed(path, **{f"day{n}": MONDAY + timedelta(n) for n in range(7)})
    world.web.pages["/"] = "<title>Home</title>"
    world.google.visits = {"101": {"2027-01-30": 5}, "102": {}}
    world.google.watched = {"a": {"title": "Mars", "views": 900}}
    world.blog()


@pytest.mark.long
def test_a_week_with_an_outage_an_expired_token_a_rate_limit_and_a_manual_run(world):
    kit, subscribers, manual, heard, billed = world.kit, world.subscribers(), [], [], []
    kit.now, answer, logins = MONDAY, world.provider.answer, dict(world.google.logins)

    def bill(request):
        reply = answer(request)
        billed.append((reply.input + 4 * reply.output) * PRICES[request.body["model"]] / 1e6)
        return reply

    def at(day, hour):
        return MONDAY + timedelta(days=day, hours=hour, minutes=-1)

    def fail(number, told=True):
        world.ci.failed.append(build := BUILD | {"id": number})
        for _ in range(2 * told):
            world.post("builds", {"event": "build.completed", "build": build})

    limited = Failure(
        429, {"type": "rate_limit_exceeded", "message": "Slow"}, {"Retry-After": "600"}
    )
    world.provider.answer = bill
    world.team.answer = lambda request: (
        heard.append((kit.now.astimezone(HOME), request.json)) or 200
    )
    plot = [
        *furnish(world),
        (at(0, 1), lambda: world.write("renders/Mars.mp4", "film", kit.now)),
        (at(0, 2), lambda: world.deployments.deploy(kit.now, "failure")),
        *((at(0, hour), lambda: world.post("fathom", CALL)) for hour in (3, 4)),
        (at(0, 0.5), lambda: fail(1)),  # for the poll
        (at(0, 1), lambda: cutover.cutover(world, "builds")),
        (at(0, 9), lambda: fail(2)),  # for the hook
        (at(3, 9), lambda: fail(3, told=False)),  # for the reconciliation
        (at(2, 1), world.google.logins.clear),
        (at(3, 13), lambda: world.google.logins.update(logins)),
        (at(3, 5), lambda: world.provider.script.append(limited)),
        (at(4, 8), lambda: manual.append(scheduling.start(world, "youtube-scripts-blockbuddies"))),
        (at(4, 15), lambda: kit.approve("newsletter-draft@2027-02-05T18:00:00Z")),
    ]
    clock = Entries(kit.engine.ledger, SimpleNamespace(key_prefix="b:", schedule_key="b::schedule"))
    Publisher(kit.engine, clock).publish(world.registry)
    on = [job for job in world.registry.jobs.values() if job.policy.is_scheduled and not job.lacks]
    slots = {
        x.name: [*takewhile(END.timestamp().__gt__, x.policy.slots(MONDAY.timestamp()))] for x in on
    }
    moments = {datetime.fromtimestamp(slot, HOME) for times in slots.values() for slot in times}

    for moment in sorted({*moments, *OUTAGE, *(when for when, _ in plot)}):
        if OUTAGE[0] < moment < OUTAGE[1]:
            continue
        if moment != OUTAGE[1]:
            kit.advance(moment - kit.now)
        kit.now = moment
        for happen in (happen for when, happen in plot if when == moment):
            happen()
        while (seen := clock.timetable.look(1000))[2]:
            clock.fire(seen[2], seen[1])
        alerts.dispatch(kit.engine)
    kit.advance(END - kit.now)

    # Every slot has one record, and those that did not go well are the ones that the plot hit.
    accounts = {name: overview.why(world, name, 1000) for name in slots}
    assert len(accounts) + 2 == len(world.registry.jobs) == 24  # two are started by hooks
    polls = accounts.pop("build-failure-poll")  # one record stands for those after its pause
    assert sum(x.slots for x in polls) == len(slots.pop("build-failure-poll"))
    assert Counter(x.state for x in polls)["succeeded"] == 1
    for name, views in accounts.items():
        assert sorted(int(x.slot.timestamp()) for x in views if x.slot) == slots[name], name
    odd = [(name, x) for name, views in accounts.items() for x in views]
    assert Counter(
        (name, x.state) for name, x in odd if x.state not in ("succeeded", "skipped")
    ) == {
        ("video-render-check", "missed"): 23,
        ("github-deploy-monitor", "missed"): 1,
        ("calendar-prep", "missed"): 1,
        ("analytics-review", "failed"): 2,
    }
    assert {name for name, x in odd if x.state == "succeeded"} == slots.keys()
    briefings = [x.why.partition(";")[0] for x in reversed(accounts["briefing-daily"])]
    assert briefings[:3] == ["started on time", "started 5h1m late", "started on time"]
    assert kit.show("briefing-daily@2027-02-04T14:00:00Z").ended_at >= at(3, 6) + timedelta(
        minutes=10
    )
    assert kit.show(manual[0]).state == "succeeded"
    assert "overlap" in kit.show("youtube-scripts-blockbuddies@2027-02-05T16:00:00Z").reason
    assert not [item for item in inbox.items(world.ledger) if "missed" not in item.question]

    # Nothing is sent twice, and nothing is lost.
    said = Counter((body["title"], body["message"]) for _, body in heard)
    assert max(said.values()) == 1
    for name in (job.name for job in on if job.policy.deliver == ["team"]):
        outputs = [kit.show(x.run).output for x in accounts[name] if x.state == "succeeded"]
        if name != "cost-dashboard":  # a long text goes in parts
            sent = [text for title, text in said if title == name]
            assert sorted(sent) == sorted(x.strip() for x in outputs if x), name
    assert [f"{when:%a %H:%M}" for when, x in heard if "fathom" in x["title"]] == ["Mon 08:00"]
    assert world.builds.texts == [f"Build {n} on main failed." for n in (1, 2, 3)]
    [weekly] = (text for title, text in said if "Total" in text and title.startswith("cost-dash"))
    assert "| learning-extraction | $0.0" in weekly
    assert sum("refuses to refresh" in text for _, text in said) == 1
    assert [len(x) for x in (subscribers.mails, world.google.videos, world.github.pulls)] == [
        1,
        1,
        7,
    ]
    assert (world.root / "MEMORY.md").read_text().count("## ") == 6

    by_night = {body["title"] for when, body in heard if not 8 <= when.hour < 23}
    assert by_night == {"briefing-daily", "email-triage", "github-deploy-monitor"}
    assert {f"{when:%H:%M}" for when, x in heard if x["title"] == "learning-extraction"} == {
        "08:00",
        "11:01",
    }

    report = costs.costs(world, days=7)
    assert report.cost_usd == pytest.approx(sum(billed), abs=1e-9)
    assert sum(spender.calls for spender in report.spenders) == len(billed)
    assert len(world.provider.requests) == len(billed) + 1  # the one that met the limit

    # Going by this history, the next week costs a daily job what this one did.
    coming = simulate(world, Scenario(start=END))
    for name in ("briefing-daily", "daily-ai-blog-pr", "youtube-scripts-blockbuddies"):
        [real], [guess] = ([x for x in y if x.name == name] for y in (report.spenders, coming.jobs))
        assert guess.cost_usd == pytest.approx(real.cost_usd), name
