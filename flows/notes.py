"""A folder of transcripts as a source, and the memory file that lessons from them are added to."""

import os
from pathlib import Path
from zlib import crc32

from duly import ask, current_run, flow, slot_time, step

MOST = 200_000  # characters, shared among the files
DAY = 86_400


@step(needs="TRANSCRIPTS_DIR")
def transcripts() -> dict[str, str]:
    """The end of each text file that has changed in the last day."""
    return _ends(_changed(since=slot_time().timestamp() - DAY))


@step(needs="TRANSCRIPTS_DIR")
def additions() -> dict[str, str]:
    """What those files have gained since this job last succeeded."""
    state, now, new = current_run().state, slot_time().timestamp(), {}
    marks = state.get("marks", {})  # of each file, the length and checksum of what was read
    for name, text in _changed(since=state.get("since", now) - DAY).items():
        length, checksum = marks.get(name, (0, 0))
        new[name] = text[length:] if crc32(text[:length].encode()) == checksum else text
        marks[name] = len(text), crc32(text.encode())
    state.update(since=now, marks={x: marks[x] for x in marks if (_folder() / x).exists()})
    return _ends({name: text for name, text in new.items() if text.strip()})


def _folder() -> Path:
    if not (folder := Path(os.environ["TRANSCRIPTS_DIR"]).expanduser()).is_dir():
        raise NotADirectoryError(f"TRANSCRIPTS_DIR is {folder}, which is not a folder.")
    return folder


def _changed(since: float) -> dict[str, str]:
    folder = _folder()
    files = (x for x in sorted(folder.rglob("*")) if x.suffix in (".md", ".txt", ".jsonl"))
    changed = (x for x in files if x.is_file() and x.stat().st_mtime > since)
    return {str(x.relative_to(folder)): x.read_text("utf-8", "replace") for x in changed}


def _ends(texts: dict[str, str]) -> dict[str, str]:
    return {name: text[-max(1, MOST // len(texts)) :] for name, text in texts.items()}


@step(needs="MEMORY_FILE")
def memory() -> str:
    return _memory_file().read_text("utf-8") if _memory_file().exists() else ""


@step(needs="MEMORY_FILE")
def remember(lessons: list[str]) -> str:
    run, lines = current_run(), "".join(f"- {' '.join(lesson.split())}\n" for lesson in lessons)
    entry = f"\n## {slot_time():%Y-%m-%d}\n\n{lines}"

    def append() -> bool:
        with _memory_file().open("a", encoding="utf-8") as file:
            return bool(file.write(entry))

    if lessons:
        run.once(run.key, append, lookup=lambda: entry in memory() or None)
    return lines


def _memory_file() -> Path:
    return Path(os.environ["MEMORY_FILE"]).expanduser()


learn = ask(prompt_file="flows/prompts/learning-extraction.md", model="judgment", returns=list[str])
learning = flow("learning-extraction", learn | remember.s())
