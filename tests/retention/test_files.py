import gzip
import os
import random
import resource
import sqlite3

import pytest

from duly import step
from duly.archive import Archive, files, writing
from duly.errors import DulyError, UsageError
from duly.operations import inbox

NAME = "2027-03-01.jsonl.gz"


def add(folder, *ids, ended=2):
    about = {"name": "n", "state": "succeeded", "created": 1, "ended": ended}
    with writing(folder) as writer:
        members = [
            [{"id": run, **about, "fields": {"ended": str(ended), "run": '{"name":"n"}'}}]
            for run in ids
        ]
        writer.append(writer.file_for("2027-03-01"), members)


def found(folder):
    archive = Archive(folder)
    return sorted(run for page in archive.ids() for run in page if archive.get(run))


def test_a_write_that_is_cut_at_any_byte_harms_nothing_before_or_after_it(tmp_path):
    add(tmp_path, "a")
    index, whole = (tmp_path / "index.sqlite").read_bytes(), (tmp_path / NAME).stat().st_size
    add(tmp_path, "b")
    data = (tmp_path / NAME).read_bytes()
    for end in (*range(whole, len(data), 7), len(data) - 1, len(data)):
        (tmp_path / "index.sqlite").write_bytes(index)
        (tmp_path / NAME).write_bytes(data[:end])
        add(tmp_path, "c")
        expected = ["a", "b", "c"] if end == len(data) else ["a", "c"]
        assert found(tmp_path) == expected
        assert gzip.decompress((tmp_path / NAME).read_bytes()).count(b"\n") == len(expected)


def test_a_lost_index_is_rebuilt_with_the_latest_copy_of_each_run(tmp_path):
    add(tmp_path, *map(str, range(300)))
    add(tmp_path, "7", ended=9)
    (tmp_path / "index.sqlite").unlink()
    assert found(tmp_path) == sorted(map(str, range(300)))
    assert Archive(tmp_path).get("7").fields["ended"] == "9"


def test_damage_anywhere_is_never_cut_away_with_what_follows_it(tmp_path):
    add(tmp_path, "a", "b", "c")
    data, chance = (tmp_path / NAME).read_bytes(), random.Random(1)
    for place in chance.sample(range(data.rindex(files.START)), 25):
        for file in tmp_path.iterdir():
            file.unlink()
        damaged = data[:place] + bytes([data[place] ^ 0xFF]) + data[place + 1 :]
        (tmp_path / NAME).write_bytes(damaged)
        add(tmp_path, "d")
        assert (tmp_path / NAME).read_bytes().startswith(damaged)
        assert {"c", "d"} <= set(found(tmp_path))


def test_deleting_a_file_drops_its_runs(tmp_path):
    add(tmp_path, "a")
    (tmp_path / NAME).unlink()
    assert found(tmp_path) == []
    add(tmp_path, "b")
    assert found(tmp_path) == ["b"]


def test_a_newer_or_damaged_index_is_refused_with_the_fix(tmp_path):
    add(tmp_path, "a")
    with sqlite3.connect(tmp_path / "index.sqlite") as index:
        index.execute("PRAGMA user_version = 3")
    index.close()
    with pytest.raises(UsageError, match="Upgrade duly"):
        found(tmp_path)
    (tmp_path / "index.sqlite").write_bytes(b"rubbish" * 1000)
    with pytest.raises(DulyError, match="Delete it"):
        found(tmp_path)


def test_runs_stay_in_redis_while_the_archive_cannot_grow(kit, retain):
    @step
    def noise():
        return os.urandom(100_000).hex()

    made = [kit.run(noise) for _ in range(3)]
    kit.advance("8d")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limit[1]))
    try:
        assert retain(0) == 3
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert "cannot be written" in inbox.items(kit.ledger)[0].question

    assert retain(0) == 0

    assert [kit.show(run).output for run in made] == [run.output for run in made]
    assert inbox.items(kit.ledger) == []
