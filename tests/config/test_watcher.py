import math
from types import SimpleNamespace

import pytest

from duly.config import watcher
from duly.config.watcher import JOBS, Watched, Watcher
from duly.config.workspace import Workspace


@pytest.fixture
def files(tmp_path, monkeypatch):
    """One job file and a fake clock. Each sleep writes the next of `edits` to the file."""
    (path := tmp_path / "beat" / "a.toml").parent.mkdir()
    path.write_text("first")
    files = SimpleNamespace(workspace=Workspace(tmp_path), path=path, now=0.0, edits=[])

    def sleep(seconds):
        files.now += seconds
        if files.edits:
            path.write_text(files.edits.pop(0))

    monkeypatch.setattr(watcher, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: files.now))
    return files


def test_files_count_as_changed_at_first_and_once_after_each_edit(files):
    jobs = Watcher(files.workspace, JOBS)
    assert [jobs.changed(), jobs.changed(), files.now] == [True, False, 0]
    for edit in (files.path.with_name("b.toml").touch, files.path.unlink):
        edit()
        assert [jobs.changed(), jobs.changed()] == [True, False]


def test_it_polls_only_once_in_its_interval(files):
    (jobs := Watcher(files.workspace, JOBS, interval=5)).accept()
    files.path.write_text("second")
    assert not jobs.is_stale()
    files.now += 5
    assert jobs.is_stale() and jobs.is_stale()


@pytest.mark.parametrize("fresh", [False, True])
def test_a_file_is_not_read_halfway_through_an_edit(files, fresh):
    text = Watched(Watcher(files.workspace, JOBS), lambda _: files.path.read_text())
    assert text.get() == "first"
    files.path.write_text("")
    files.edits = ["sec", "second"]
    assert text.get(fresh=fresh) == "second"


@pytest.mark.parametrize(("max_wait", "waits_to_the_end"), [(1, False), (math.inf, True)])
def test_it_waits_for_a_long_checkout_only_if_asked(files, max_wait, waits_to_the_end):
    (jobs := Watcher(files.workspace, JOBS, max_wait=max_wait)).accept()
    files.path.write_text("")
    files.edits = ["x" * size for size in range(10, 60)]
    assert jobs.changed() and (not files.edits) == waits_to_the_end


def test_an_edit_during_a_read_is_not_missed(files):
    def read(_):
        text = files.path.read_text()
        files.path.write_text("second")
        return text

    text = Watched(Watcher(files.workspace, JOBS), read)
    assert [text.get(), text.get()] == ["first", "second"]


def test_a_read_that_fails_is_not_followed_by_the_old_value(files):
    files.path.write_text("1")
    number = Watched(Watcher(files.workspace, JOBS), lambda _: int(files.path.read_text()))
    assert number.get() == 1
    files.path.write_text("one")
    for _ in range(2):
        with pytest.raises(ValueError, match="one"):
            number.get()
