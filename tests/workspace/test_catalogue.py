"""Each job of the root workspace, from its sources to what it sends."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tomllib
from datetime import date
from pathlib import Path

import pytest

from duly.jobs import scheduling
from duly.operations import inbox
from support.imap import Imap
from support.provider import Reply

ROOT = Path(__file__).parents[2]
STANDUP = """SUMMARY:Stand-up
DTSTART;TZID=Europe/Paris:20270104T180000
DURATION:PT15M
RRULE:FREQ=DAILY
EXDATE;TZID=Europe/Paris:20270205T180000
LOCATION:Room 2
DESCRIPTION:Bring the roadmap
ATTENDEE;CN=Bo:mailto:bo@example.com"""


def test_the_manual_lists_every_job():
    jobs = {name for path in ROOT.glob("beat/*.toml") for name in tomllib.loads(path.read_text())}
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/catalogue.md").read_text())
    assert set(re.findall(r"`(.*?)`", " ".join(rows))) == jobs


def test_a_fresh_clone_has_every_job_off_even_with_keys_in_the_shell(private_site):
    for folder in ("flows", "beat", "policies", "workers"):
        shutil.copytree(ROOT / folder, private_site.root / folder, dirs_exist_ok=True)
    shutil.copy(ROOT / ".env.example", private_site.root / ".env")
    keys = dict.fromkeys(["OPENROUTER_API_KEY", "ANTHROPIC_API_KEY", "GITHUB_TOKEN"], "a-key-1234")
    lean = "import sys; sys.modules.update(feedparser=None, icalendar=None, imap_tools=None)"

    def duly(*words):
        command = [
            sys.executable,
            "-c",
            f"{lean}; from duly.cli import main; main()",
            *words,
            "--json",
        ]
        env = keys | {"PATH": os.environ["PATH"]}
        return json.loads(subprocess.check_output(command, cwd=private_site.root, env=env))

    jobs = {job["name"]: job for job in duly("list") if job["kind"] == "job"}
    assert len(jobs) >= 22
    assert [name for name, job in jobs.items() if job["next_run_at"] or not job["needs"]] == []
    assert jobs["calendar-prep"]["needs"] == ["CALENDAR_URL", "TEAM_CHANNEL_URL"]
    example = (ROOT / ".env.example").read_text()
    needed = re.findall(r"[A-Z]\w+", str([job["needs"] for job in jobs.values()]))
    assert [name for name in needed if f"\n{name}=" not in example] == []

    week = duly("simulate", "--days", "7")
    slots = {job["name"]: job["slots"] for job in week["jobs"]}
    assert [slots[x] for x in ("email-triage", "memory-audit", "video-render-check")] == [
        14,
        1,
        672,
    ]
    assert {message["name"] for message in week["held"]} >= {"learning-extraction"}
    assert "briefing-daily" not in {message["name"] for message in week["held"]}
    assert 0 < week["cost_usd"] < 40
    assert not (private_site.root / ".duly" / "data").exists()


def test_the_briefing_takes_fifteen_lines_at_most():
    text = "[briefing-daily]" + (ROOT / "beat/daily.toml").read_text().split("[briefing-daily]")[1]
    block = text.split("\n\n")[0]
    assert len(block.splitlines()) <= 15
    assert tomllib.loads(block)["briefing-daily"].keys() >= {
        "hydrate",
        "on_failure",
        "report",
        "deliver",
    }


def test_the_briefing_waits_for_news_and_is_then_checked_filed_and_sent(world):
    world.run("briefing-daily", "skipped")
    assert world.models == []

    world.imap.receive(
        "Café contract", world.ago(hours=3), text="<p>Sign <b>today</b></p>", html=True
    )
    world.imap.receive("Read", world.ago(hours=3)).flags.add(r"\Seen")
    world.imap.receive("Old", world.ago(days=4))
    world.calendar(STANDUP)
    world.write("transcripts/chat.md", "We ship on Friday.", world.ago(hours=5))
    world.write("transcripts/stale.md", "Long ago.", world.ago(days=2))
    run = world.run("briefing-daily")
    assert [(x["subject"], x["text"]) for x in world.given["mail"]] == [
        ("Café contract", "Sign today")
    ]
    assert [x["start"] for x in world.given["meetings"]] == ["2027-02-04 Thu 09:00"]
    assert world.given["conversations"] == {"chat.md": "We ship on Friday."}
    assert "Wednesday 03 February 2027" in world.provider.requests[0].prompt
    assert (world.root / "memory/briefings/2027-02-03.md").read_text().startswith(run.output)
    assert (world.team.texts, world.models) == ([run.output], ["data"])
    assert world.imap.subjects("INBOX", r"\Seen") == ["Read"]

    world.provider.answer = lambda request: Reply("I could not find your mail.")
    world.run("briefing-daily", "failed")
    assert "I could not find your mail." not in world.team.texts


def test_triage_flags_and_archives_only_what_it_showed_the_model_and_only_once(world):
    world.imap.receive("Binned", world.ago(days=30)).flags.add(r"\Deleted")
    for subject in ("Invoice overdue", "Weekly tips", "Lunch?"):
        world.imap.receive(subject, world.ago(hours=1))
    world.run("email-triage")
    assert world.imap.subjects("INBOX", r"\Flagged") == ["Invoice overdue"]
    assert world.imap.subjects("INBOX") == ["Binned", "Invoice overdue", "Lunch?"]
    assert world.imap.subjects("Old") == ["Weekly tips"]
    world.run("email-triage", "skipped")
    world.imap.receive("Nothing much", world.ago(hours=1))
    world.run("email-triage")
    assert [letter["subject"] for letter in world.given] == ["Nothing much"]
    assert world.team.texts == ["- bo@example.com: Invoice overdue. It is due."]


def test_mail_is_read_with_an_oauth_login_and_again_if_the_line_drops(world):
    world.imap.receive("Invoice overdue", world.ago(hours=1))
    world.imap.accepts = lambda bearer: world.google.tokens[bearer][0] == "mail"
    world.imap.hang_ups = 1
    del os.environ["IMAP_PASSWORD"]
    assert world.registry.get("email-triage").lacks == ["IMAP_PASSWORD or MAIL_REFRESH_TOKEN"]
    os.environ["MAIL_REFRESH_TOKEN"] = "refresh-for-mail"
    assert world.registry.get("email-triage").lacks == []
    world.run("email-triage")
    assert world.imap.subjects("INBOX", r"\Flagged") == ["Invoice overdue"]


def test_a_mail_server_that_is_busy_is_asked_again(world):
    world.imap.receive("Invoice overdue", world.ago(hours=1))
    world.imap.password = os.environ["IMAP_PASSWORD"] = "contrase\u00f1a-del-buz\u00f3n"
    world.imap.refusals = {
        "authenticate": "[ALERT] Too many simultaneous connections. (Failure)",
        "search": "[UNAVAILABLE] Try later.",
        "store": "[INUSE] The mailbox is locked.",
    }
    world.run("email-triage")
    assert not world.imap.refusals
    assert world.imap.subjects("INBOX", r"\Flagged") == ["Invoice overdue"]


def test_calendar_prep_gets_the_next_days_meetings_in_local_time(world):
    cancelled = "SUMMARY:Off\nDTSTART:20270203T230000Z\nSTATUS:CANCELLED"
    world.calendar(STANDUP, cancelled, "SUMMARY:Fair\nDTSTART;VALUE=DATE:20270204")
    run = world.run("calendar-prep")
    fair, standup = world.given["meetings"]
    assert (fair["title"], fair["start"]) == ("Fair", "2027-02-04 Thu")
    assert list(standup.values()) == [
        "Stand-up",
        "2027-02-04 Thu 09:00",
        "Room 2",
        ["Bo"],
        "Bring the roadmap",
    ]
    assert world.team.texts == [run.output]


def test_contacts_are_those_that_got_no_letter_for_two_weeks(world):
    rows = [
        "\ufeffName,Email",
        "Bo,BO@example.com",
        "Cy,cy@example.com",
        "Di,di@example.com",
        "Ed,",
    ]
    world.write("contacts.csv", "\r\n".join(rows))
    world.imap.receive("Hi", world.ago(days=3), folder="Sent Items", To="Bo <bo@example.com>")
    world.imap.receive("Hi", world.ago(days=20), folder="Sent Items", To="cy@example.com")
    run = world.run("contact-intelligence")
    assert [row["name"] for row in world.given["contacts"]] == ["Cy", "Di"]
    assert world.team.texts == [run.output]


def test_scripts_are_written_four_at_a_time_and_no_topic_twice(world):
    world.write("blocks.txt", "\n".join(f"topic {n}" for n in range(14)))
    world.write("stars.txt", "Mars\n\nVenus\nPluto\n")
    run = world.run("youtube-scripts-blockbuddies")
    assert [x for x in run.output.splitlines() if x[:2] == "##"] == [
        f"## topic {n}" for n in range(12)
    ]
    assert (world.models, len(world.given)) == (["bulk"] * 3, 4)
    [report] = (world.root / "reports/youtube-scripts-blockbuddies").iterdir()
    assert report.read_text().startswith(run.output)
    rest, stars = (
        scheduling.start(world, f"youtube-scripts-{x}") for x in ("blockbuddies", "stellartruths")
    )
    assert "youtube-scripts" in world.kit.show(stars, settle=False).reason  # the lock
    assert world.kit.show(rest).output.startswith("## topic 12")
    assert world.kit.show(stars).state == "succeeded"
    assert world.provider.requests[-1].prompt.count(">\nMars\nVenus\n</") == 1
    world.run("youtube-scripts-blockbuddies", "skipped")

    world.write("stars.txt", "\ufeffIo\r\nVenus \r\nIo\r\nPluto\r\n")  # the list is tidied
    world.run("youtube-scripts-stellartruths")
    assert world.given == "Io\nPluto"


def test_the_analytics_review_compares_two_whole_weeks(world):
    visits = {
        "2027-02-03": 1,
        "2027-02-02": 30,
        "2027-01-27": 10,
        "2027-01-26": 80,
        "2027-01-19": 1,
    }
    world.google.visits = {"101": visits, "102": {}}
    run = world.run("analytics-review")
    sessions = {
        site: [x["sessions"] for x in weeks.values()]
        for site, weeks in world.given["sites"].items()
    }
    assert sessions == {"101": [40, 80], "102": [0, 0]}
    assert world.team.texts == [run.output]


def test_feed_jobs_read_their_own_days_and_wait_as_long_as_a_site_asks(world):
    world.feed("/r/one.rss", fresh=world.ago(hours=2), stale=world.ago(days=2))
    world.feed("/r/two.rss", other=world.ago(hours=20))
    world.feed("/rival.rss", launch=world.ago(days=6), ancient=world.ago(days=8))
    world.web.script.append((429, {"Retry-After": "900"}))
    digest = world.run("reddit-digest")
    assert (digest.ended_at - digest.started_at).total_seconds() >= 900
    threads = [(x["title"], x["text"]) for x in world.given["threads"]]
    assert threads == [("fresh", "On fresh & more"), ("other", "On other & more")]
    intel = world.run("competitive-intel")
    assert [x["link"] for x in world.given["articles"]] == ["https://example.com/launch"]
    assert (world.team.texts, world.models) == ([digest.output, intel.output], ["bulk"] * 2)

    world.web.pages["/rival.rss"] = "<html>Sign in</html>"
    os.environ["COMPETITOR_FEEDS"] += "?feed=private"
    error = world.run("competitive-intel", "failed").error
    assert "is not an RSS or Atom feed" in error
    assert "private" not in error


def test_every_feed_is_read_though_reddit_serves_one_a_minute(world):
    serve, served = world.web.answer, [world.ago(hours=1)]

    def reddit(request):
        if served[-1] > world.ago(minutes=1):
            return 429, {"X-RateLimit-Remaining": "0.0", "X-RateLimit-Reset": "59"}
        served.append(world.kit.now)
        return serve(request)

    for n in range(6):
        world.feed(f"/{n}.rss", **{f"thread{n}": world.ago(hours=1)})
    os.environ["REDDIT_FEEDS"] = " ".join(f"{world.web.url}/{n}.rss" for n in range(6))
    world.web.answer = reddit
    world.run("reddit-digest")
    assert (len(world.given["threads"]), len(world.web.requests)) == (6, 11)


def test_lessons_are_added_to_the_memory_that_the_audit_reads(world):
    world.run("learning-extraction", "skipped")
    world.run("memory-audit", "skipped")
    world.write("MEMORY.md", "# Memory\n")
    world.write("transcripts/call.txt", "Tuesdays are bad for deploys.", world.ago(hours=1))
    world.run("learning-extraction")
    audit = world.run("memory-audit")
    assert world.given["memory"] == "# Memory\n\n## 2027-02-03\n\n- A lesson from call.txt.\n"
    assert (world.models, world.team.texts[-1]) == (["judgment"] * 2, audit.output)


def test_each_line_of_a_transcript_is_learned_from_once_whenever_the_job_runs(world):
    world.write("transcripts/long.md", "Monday. ", world.ago(hours=1))
    world.write("transcripts/ancient.md", "Long ago.", world.ago(days=9))
    world.write("transcripts/redone.md", "A draft.", world.ago(hours=1))
    world.run("learning-extraction")
    world.run("learning-extraction", "skipped")
    world.kit.advance("3d")
    world.write("transcripts/long.md", "Monday. Tuesday.", world.ago(days=2))
    world.write("transcripts/redone.md", "The whole call.", world.ago(days=2))
    world.run("learning-extraction")
    assert world.given["transcripts"] == {"long.md": "Tuesday.", "redone.md": "The whole call."}


def test_the_cost_jobs_report_what_the_others_have_spent(world):
    world.run("model-report", "skipped")
    world.write("stars.txt", "Mars")
    cost = world.run("youtube-scripts-stellartruths").cost_usd
    world.run("cost-dashboard")
    assert "| youtube-scripts-stellartruths | $0.00" in world.team.texts[0]
    world.run("model-report")
    [spender] = (x for x in world.given["spenders"] if x["runs"])
    assert (spender["models"], spender["cost_usd"]) == (["local/bulk"], cost)


def test_youtube_analytics_fetches_analyzes_each_video_and_recommends(world):
    world.run("youtube-analytics", "skipped")
    world.google.watched = {"a": {"title": "Mars", "views": 900}, "b": {"title": "Io", "views": 4}}
    run = world.run("youtube-analytics")
    prompts = "".join(request.prompt for request in world.provider.requests[:2])
    assert '"title":"Mars","published":"2027-01-20T10:00:00Z","figures":{"views":900.0' in prompts
    assert (world.models, len(world.given)) == (["data", "data", "judgment"], 2)
    assert world.google.days == [date(2027, 1, 24), date(2027, 1, 30)]  # seven whole ones
    assert world.team.texts == [run.output]


def test_a_render_is_uploaded_once_and_privately_though_the_connection_breaks(world):
    assert "`when` check" in world.run("video-render-check", "skipped").reason
    world.write("renders/growing.mp4", "half", world.ago(seconds=5))
    for name, cut in {"Mars": 400, "Io": 1000}.items():  # in the middle, and before the answer
        world.write(
            f"renders/{name}.mp4", film := "".join(f"{n:4}" for n in range(250)), world.ago(hours=1)
        )
        world.google.cut_after = cut
        world.run("video-render-check")
    videos = [
        (x["snippet"]["title"], x["status"], x["data"].decode()) for x in world.google.sessions
    ]
    assert videos == [(name, {"privacyStatus": "private"}, film) for name in ("Mars", "Io")]
    assert sorted(os.listdir("renders/uploaded")) == ["Io-video1.mp4", "Mars-video0.mp4"]
    assert "Mars: https://studio.youtube.com/video/video0/edit" in world.team.texts[0]


@pytest.mark.parametrize(
    ("job", "quota", "hours"),
    [
        ("analytics-review", "tokens", 1),
        ("youtube-analytics", "units", 24),
        ("video-render-check", "uploads", 24),
    ],
)
def test_a_job_waits_until_google_has_renewed_its_quota(world, job, quota, hours):
    world.google.visits = {"101": {}, "102": {}}
    world.google.watched = {"a": {"title": "Mars", "views": 900}}
    world.write("renders/Mars.mp4", "film", world.ago(hours=1))
    world.google.used_up = quota, world.kit.now.timestamp() + hours * 3600
    world.run(job)
    assert sum(request.status >= 400 for request in world.google.requests) == 1


def test_an_upload_whose_session_has_expired_begins_anew(world):
    world.write("renders/Mars.mp4", "film", world.ago(hours=1))
    serve = world.google.answer
    world.google.answer = lambda request: 403 if request.method == "PUT" else serve(request)
    world.run("video-render-check", "failed")
    world.google.answer, world.google.sessions[0]["began"] = serve, 0
    world.run("video-render-check")
    assert [x["data"] for x in world.google.sessions] == [b"", b"film"]


def test_an_upload_is_announced_though_the_next_is_refused(world):
    for hours, name in enumerate(["Zeta", "Alpha"], 1):
        world.write(f"renders/{name}.mp4", "film", world.ago(hours=hours))
    serve = world.google.answer
    world.google.answer = lambda request: 403 if b"Zeta" in request.body else serve(request)
    states = [world.kit.show(scheduling.start(world, "video-render-check")).state for _ in range(2)]
    assert ["Alpha: https://" in text for text in world.team.texts] == [True]
    assert states == ["succeeded", "failed"]


def test_a_failed_deployment_is_found_behind_a_hundred_others_and_a_secondary_limit(world):
    world.deployments.deploy(world.ago(hours=2), "failure")
    for _ in range(100):
        world.deployments.deploy(world.ago(hours=1), "success")
    world.deployments.script.append((403, {}, {"message": "You hit a secondary rate limit."}))
    run = world.run("github-deploy-monitor")
    assert "acme/site at 1111111" in run.output
    assert (run.ended_at - run.started_at).total_seconds() >= 60


def test_each_failed_deployment_is_told_once_with_no_model(world):
    world.deployments.deploy(world.ago(days=5), "failure")
    world.deployments.deploy(world.ago(hours=2), "failure", "success")
    world.deployments.deploy(world.ago(hours=1))
    world.run("github-deploy-monitor", "skipped")
    world.deployments.deploy(world.ago(hours=1), "pending", "error")
    world.run("github-deploy-monitor")
    world.run("github-deploy-monitor", "skipped")
    line = "- acme/site at 4444444, to Production: Build error https://logs.example/4"
    assert (world.team.texts, world.models) == ([f"Deployments that failed:\n{line}"], [])


def test_a_recorded_call_is_reported_once_however_often_fathom_posts_it(world):
    said = [{"speaker": {"display_name": "Bo"}, "text": "We sign in May.", "timestamp": "00:01:02"}]
    call = {"title": "Renewal", "url": "https://example.com/7", "transcript": said}
    call |= {"recording_start_time": "2027-02-03T19:00:00Z"}
    for _ in range(2):
        world.post("fathom", call | {"recording_id": 7, "crm_matches": "private"})
    run = world.kit.show("fathom-transcript-processor")
    assert (world.given, world.models, world.team.texts) == (call, ["judgment"], [run.output])


def test_the_mailbox_password_goes_only_to_a_server_whose_certificate_is_good(world):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mail"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(make.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate.pem", "key.pem")
    with Imap(tls) as server:
        os.environ["IMAP_URL"] = server.url
        assert "CERTIFICATE_VERIFY_FAILED" in world.run("email-triage", "failed").error
        assert server.logins == 0
        os.environ["SSL_CERT_FILE"] = "certificate.pem"
        assert world.run("email-triage", "skipped").reason == "no new mail"


def test_token_refresh_uses_each_login_that_is_set_up(world):
    assert world.run("token-refresh").output == ["google", "youtube"]
    del os.environ["ANALYTICS_REFRESH_TOKEN"]
    world.kit.advance("7d")
    assert world.run("token-refresh").output == ["youtube"]
    assert world.google.refreshes == {"analytics": 1, "youtube": 2}


def test_the_newsletter_goes_out_only_as_a_person_approves_it(world):
    subscribers = world.subscribers()
    for path in ("/blog.rss", "/r/one.rss", "/r/two.rss"):
        world.feed(path, news=world.ago(days=3))
    draft = world.run("newsletter-draft", "waiting")
    assert [len(world.given[key]) for key in ("articles", "community")] == [1, 2]
    assert (world.root / "drafts/newsletter-2027-02-03.md").exists()
    assert [item.kind for item in inbox.items(world.ledger)] == ["approval"]
    assert subscribers.texts == []
    assert world.kit.approve(draft, edit="Dear all, hello.").state == "succeeded"
    world.run("newsletter-draft", "waiting")
    world.kit.advance("30d")
    assert subscribers.texts == ["Dear all, hello."]


def test_the_blog_job_opens_one_pull_request_for_one_new_post(world):
    world.blog()
    world.run("daily-ai-blog-pr")
    [pull] = world.github.pulls
    changed = ["git", "-C", "blog.git", "diff", "--name-only", "main", pull["head"]["ref"]]
    assert subprocess.check_output(changed, text=True) == "posts/2027-02-03.md\n"
    assert os.listdir("blog/posts") == ["2027-01-01.md"]

    world.kit.advance("1d")
    world.provider.answer = lambda request: Reply("I have written the post.")
    world.run("daily-ai-blog-pr", "failed")
    assert (len(world.github.pulls), [x.kind for x in inbox.items(world.ledger)]) == (1, ["review"])
