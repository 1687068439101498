"""Hermes Agent's scripts, monitors and counts of runs, as shell lines."""

import os
import shlex
from pathlib import Path

from duly.importers.agents.hermes.models import Job
from duly.importers.entry import Entry, Unsupported


def line(script: str, job: Job, home: Path, entry: Entry) -> str:
    """As in Hermes, the file's ending chooses its interpreter, and its first line does not."""
    path = home / "scripts" / os.path.expanduser(script)
    entry.files.append(str(path))
    python = os.path.expanduser(job.interpreter or "python3")
    program = "bash" if path.suffix.lower() in (".sh", ".bash") else python
    if program == "python3":
        entry.notes.append(f"{path.name} ran in Hermes's own Python, and now runs in python3.")
    call = shlex.join([program, str(path)])
    return call if job.workdir else f"cd {shlex.quote(str(path.parent))} && {call}"


def sources(job: Job, home: Path, entry: Entry) -> dict[str, str]:
    """Return the lines whose output the prompt gets, by name."""
    found = {}
    if job.script:
        found["script"] = line(job.script, job, home, entry)
        entry.notes.append(
            "If its script fails, so does the run. Hermes had the model report that."
        )
    if job.monitor_script and job.monitor_url:
        raise Unsupported("it has both `monitor_script` and `monitor_url`")
    if job.monitor_script:
        found["monitor"] = _if_changed(line(job.monitor_script, job, home, entry))
    if job.monitor_url:
        found["monitor"] = _if_changed(f"curl -fsSL -m 30 --url {shlex.quote(job.monitor_url)}")
    if "monitor" in found:
        entry.notes.append(
            "On a change, the model gets the monitor's output and its own last reply, and no diff. "
            "The first run counts as a change."
        )
    return found


def _if_changed(source: str) -> str:
    return (
        f"new=$({source}) || exit\n"
        'sum=$(printf %s "$new" | cksum)\n'
        'if [ "$sum" = "$(cat "$DULY_STATE/monitor" 2>/dev/null)" ]\n'
        "then echo '{\"wakeAgent\": false}'\n"
        'else echo "$sum" > "$DULY_STATE/monitor"; printf \'%s\\n\' "$new"\n'
        "fi"
    )


def countdown(job: Job, entry: Entry) -> str | None:
    """Return a `when` check that passes as often as the job had runs left."""
    if not job.repeat.times or job.repeat.times < 0 or "at" in entry.options:
        return None
    left = max(0, job.repeat.times - job.repeat.completed)
    entry.notes.append(
        f"It had {left:,} of {job.repeat.times:,} runs left. Its `when` check counts those that "
        "succeed, and then skips the rest."
    )
    entry.incidental.add("when")
    return (
        'n=$(cat "$DULY_STATE/runs" 2>/dev/null || echo 0); '
        f'[ "$n" -lt {left} ] && echo $((n + 1)) > "$DULY_STATE/runs"'
    )
