"""What goes from stage to stage is exact, and what is shown has no secrets."""

import pytest

from duly import limits, secrets

TEXTS = [
    b"Write it as postgres://user:password@localhost/app\n",
    b"\xef\xbb\xbfid,name\r\n1,\0\r\n",
    b"the key is made-up-key-4821.\n",
    b"row 0123456789\n" * 150_000,
]
JOBS = """
[first]
hydrate = "cat in"
command = "tee hydrated"
verify = "cat > verified"

[second]
after = "first"
command = "cat > followed"
"""


@pytest.mark.parametrize("data", TEXTS, ids=lambda data: repr(data[:20]))
def test_each_stage_gets_the_bytes_that_were_printed(office, server, data):
    secrets.learn("made-up-key-4821", "KEY")
    (office.root / "in").write_bytes(data)
    office.publish(JOBS)
    assert office.run("first").state == "succeeded"
    for name in ("hydrated", "verified", "followed"):
        assert (office.root / name).read_bytes() == data
    kept = [*server.folder.rglob("*.aof"), *office.root.glob("reports/first/*")]
    assert len(kept) > 1 and not [path for path in kept if b"made-up-key" in path.read_bytes()]


@pytest.mark.parametrize(
    "job", ['hydrate = "cat in"\ncommand = "cat"', 'command = "cat in"\nverify = "cat"']
)
@pytest.mark.parametrize(
    ("data", "words"),
    [(b"caf\xe9", "byte 4 of its output is not UTF-8"), (b"x" * 5001, "5,001 bytes")],
)
def test_data_that_cannot_be_passed_on_exactly_fails_its_stage(
    office, monkeypatch, job, data, words
):
    monkeypatch.setitem(vars(limits.VALUE_BYTES), "value", 5000)
    (office.root / "in").write_bytes(data)
    office.publish(f"[job]\n{job}")
    assert words in office.run("job").error


def test_a_stage_whose_secret_has_changed_fails_and_names_it(office):
    secrets.learn("made-up-key-4821", "KEY")
    office.write("in", "made-up-key-4821")
    office.publish('[job]\nhydrate = "cat in"\ncommand = "test -e go && cat"')
    run = office.run("job")
    secrets._learned.clear()
    office.write("go", "")
    assert "held the secret KEY" in office.kit.retry(run).error
    assert office.kit.retry(run, from_step="hydrate").state == "succeeded"
