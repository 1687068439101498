"""What `.env` holds is secret unless it plainly is not, wherever text is shown."""

import json

import pytest

from duly import secrets
from duly.secrets import references
from duly.worker.logs import LINE_LENGTH, Log
from support import until

SECRET = {
    "ANYTHING": "hunter",
    "DB_PASSWORD": "zq7",
    "PIN": "4821",
    "CARD": "4111111111111111",
    "VAULT": "correct horse battery staple",
    "SERVICE_URL": "https://example.com/in/Xk29fjs81LqP0z",
    "ALERTS": "https://example.com/mytopic",
    "FEED_URL": "https://example.com/feed?key=abc",
    "BUCKET_NAME": "aB3dE5fG7hJ9",
    "DB_PASSWORD_STAGE": "hunter2",
    "SMTP_PW": "hunter.two",
    "NTFY_URL": "https://ntfy.sh/my-alerts",
    "DULY_MINE": "opensesame",
    "SORTED": "made-up-word-77",
}
PLAIN = {
    "DEBUG": "true",
    "USE_AUTH": "1",
    "WORKERS": "8",
    "MAX_ROWS": "1000000",
    "START": "2027-01-01",
    "MAX_TOKENS": "4096",
    "TZ": "Europe/Paris",
    "DB": "db.example.com:5432",
    "SITE_URL": "https://example.com/blog",
    "OLLAMA": "http://localhost:11434/v1",
    "MAIL_FROM": "news@example.com",
    "REPORTS": "/srv/reports/daily",
    "MODEL": "openai/gpt-4o-mini",
    "DEPLOY_REPOS": "acme/site acme/api",
    "TELEGRAM_CHAT": "-1001234567890",
    "SORT_KEY": "created_at",
    "KEY_FILE": __file__,
}


@pytest.mark.parametrize("name", SECRET | PLAIN)
def test_which_values_are_hidden(name):
    secrets.learn_dotenv({name: (value := (SECRET | PLAIN)[name])})
    assert secrets.redact(f"<{value}>") == (f"<[{name}]>" if name in SECRET else f"<{value}>")


def test_a_value_can_be_declared_no_secret(monkeypatch):
    monkeypatch.setenv("DULY_NOT_SECRET", "OTHER, GREETING")
    secrets.learn_dotenv({"GREETING": "hello"})
    assert secrets.redact("hello") == "hello"


@pytest.mark.parametrize(
    ("value", "part"),
    [
        ("-----BEGIN KEY-----\nfirst line\nsecond line\n-----END KEY-----", "second line"),
        ("one-key,other-key", "other-key"),
        ("host=db password=swordfish dbname=x", "swordfish"),
        ("pässwörd", r"p\xc3\xa4ssw\xc3\xb6rd"),
        ('{"type": "account", "private": "Xk29fjs81LqP"}', "Xk29fjs81LqP"),
        ("postgres://app:p%40ssword@db/app", "p@ssword"),
    ],
)
def test_a_part_is_hidden_as_the_whole_is(value, part):
    secrets.learn_dotenv({"X": value})
    assert secrets.redact(f"<{part}>") == "<[X]>"


def test_the_ends_of_a_secret_that_a_library_has_cut_are_hidden():
    secrets.learn(key := "Qw8rTy3uIo9pAs5dFg1hJk7lZx2cVb6nM4aB0cDeFgHi", "KEY")
    assert (
        secrets.redact(f"{{'t': '{key[:14]}...{key[-22:]}'}} so... on")
        == "{'t': '[KEY]...[KEY]'} so... on"
    )


def test_a_short_secret_spoils_no_longer_word():
    secrets.learn("cat", "PET")
    assert secrets.redact("cat category\\ncat") == "[PET] category\\n[PET]"


@pytest.mark.parametrize("before", range(2 * LINE_LENGTH - 30, 2 * LINE_LENGTH + 10, 10))
def test_no_cut_in_a_long_line_leaves_a_part_of_a_secret(before):
    secrets.learn(key := "Qq1" * 10, "KEY")
    log, line = Log("0", 1), "." * before + key + "." * 50
    for first in range(0, len(line), 7):
        log.write("stdout", line[first : first + 7])
    assert "Qq" not in (text := str(log.take(last=True))) and "[KEY]" in text


@pytest.mark.parametrize("value", ['say "12345678"\n', {"12345678": [12345678]}, '$[["KEY"]]'])
def test_a_concealed_value_comes_back_exactly_and_can_be_shown_anywhere(value):
    secrets.learn("12345678", "KEY")
    stored = references.conceal(text := json.dumps(value).encode())
    assert references.reveal(stored) == text and b"12345678" not in stored
    secrets._learned.clear()
    assert "[KEY]" in str(json.loads(references.mask(stored))) or stored == text


def test_the_next_step_gets_a_secret_and_no_command_log_report_or_message_shows_it(site):
    site.write(".env", 'WORD="first-made-up\nsecond-made-up"')
    site.write("policies/out.toml", "channels.file.command = 'cat > sent'")
    site.write("beat/jobs.toml", '[job]\nflow = "main"\ndeliver = "file"\napprove = true')
    site.flows("""
        import logging
        print("imported with", os.environ["WORD"])

        @step
        def give():
            logging.getLogger(__name__).warning("with %s", word := os.environ["WORD"])
            try:
                raise KeyError(word)
            except KeyError:
                logging.exception("failed")
            subprocess.Popen('sleep 0.2; echo "left $WORD"', shell=True)
            return {"word": word}

        @step
        def take(given):
            return [given["word"] == os.environ["WORD"], given]

        @shared_task(name="plain")
        def plain():
            return os.environ["WORD"]

        main = flow("main", give.s() | take.s())
    """)
    worker = site.worker("-c1")
    run = site.call("job").split()[-1]
    site.call("plain")
    shown = until(lambda: site.json("inbox"))
    site.duly("approve", shown[0]["id"])
    assert site.wait(run).output[0] is True
    until(lambda: all(x in worker.log.read_text() for x in ("left [WORD]", "succeeded in")))
    commands = [("show", run, "--json"), ("runs", "--json"), ("logs", run), ("report", run)]
    texts = [site.duly(*command).stdout for command in commands]
    files = [worker.log, site.root / "sent", *site.root.glob("reports/job/*")]
    for text in [str(shown), *texts, *(file.read_text() for file in files)]:
        assert "[WORD]" in text and "made-up" not in text
