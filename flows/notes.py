"""A folder of transcripts as a source, and the memory file that lessons from them are added to."""

import os
from pathlib import Path

from duly import ask, current_run, flow, slot_time, step

MOST = 200_000  # characters, shared among the files


@step(needs="TRANSCRIPTS_DIR")
def transcripts() -> dict[str, str]:
    """The end of each text file that has changed in the last day."""
    folder, since = (
        Path(os.environ["TRANSCRIPTS_DIR"]).expanduser(),
        slot_time().timestamp() - 86_400,
    )
    if not folder.is_dir():
        raise NotADirectoryError(f"TRANSCRIPTS_DIR is {folder}, which is not a folder.")
    texts = (path for path in sorted(folder.rglob("*")) if path.suffix in (".md", ".txt", ".jsonl"))
    changed = [path for path in texts if path.stat().st_mtime > since]
    share = MOST // max(1, len(changed))
    return {str(x.relative_to(folder)): x.read_text("utf-8", "replace")[-share:] for x in changed}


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
