"""A job's own retention, and the report files of runs that are erased."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from duly.config.snapshot import Snapshot
from duly.config.workspace import Workspace
from duly.errors import UsageError
from duly.jobs import dynamic, reports
from duly.jobs.loader import JobFiles
from duly.jobs.run_info import short_id, stage_of
from duly.jobs.stage_names import REPORT
from duly.ledger import Ledger, RunRecord
from duly.ledger.erasing import HistoryExtension


class JobHistory(HistoryExtension):
    def keep(self, ledger: Ledger, config: Snapshot) -> Mapping[str, float | None]:
        files, rows = JobFiles.of(config), dynamic.starting_with(ledger.connection, "")
        files = files.with_dynamic([k for k, x in rows.items() if "keep" in x.table()], rows, files)
        # Such as a scheduled flow whose module this process could not import.
        unknown = ledger.jobs.published().keys() - files.policies.keys() - rows.keys()
        if files.faulty_files or files.faulty_jobs or unknown:
            raise UsageError("Nothing is deleted while a job's own `keep` cannot be read.")
        return {name: x.keep for name, x in files.policies.items() if "keep" in x.model_fields_set}

    def erase(self, ledger: Ledger, run: RunRecord) -> Iterator[tuple[str, Any]]:
        stage = stage_of(ledger, run, REPORT) if "job" in run else None
        details = ledger.values.read(run["id"], stage["output"]) if stage else None
        if details and details["path"]:
            written = ledger.history.checkpoints_named(run["id"], reports.WRITTEN).values()
            digests = [digest for each in written for digest in each]
            yield details["host"], [details["path"], short_id(run["id"]), digests]

    def delete(self, workspace: Workspace, file: Any) -> None:
        """Leave a file that is no longer that run's: another may have taken its name."""
        name, mark, digests = file
        if (path := workspace.root / name).is_file():
            data = path.read_bytes()
            if f"<!-- {mark} -->".encode() in data or hashlib.sha256(data).hexdigest() in digests:
                path.unlink()


HISTORY_EXTENSIONS = [JobHistory()]
