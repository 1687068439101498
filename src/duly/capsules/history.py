"""Removes the capsule that an erased run has left."""

from collections.abc import Iterator
from typing import Any

from duly.capsules import steps, views
from duly.capsules.capsule import of_run
from duly.config.workspace import Workspace
from duly.jobs.run_info import stage_of
from duly.ledger import Ledger, RunRecord
from duly.ledger.erasing import HistoryExtension


class CapsuleHistory(HistoryExtension):
    def erase(self, ledger: Ledger, run: RunRecord) -> Iterator[tuple[str, Any]]:
        if "job" in run and not stage_of(ledger, run, views.RELEASE):
            made = of_run(ledger, run["id"])
            if host := made.host if made else run.get("host"):  # a crash may have left half of one
                yield host, [run["id"], "worked" in run]

    def delete(self, workspace: Workspace, file: Any) -> None:
        """Work that has passed its checks stays on its branch, as with `duly clean`."""
        run, has_worked = file
        for capsule in (x for x in steps.on_this_host(workspace) if x.run == run):
            with steps.locked(capsule):
                steps.remove(capsule, keep_work=has_worked)


HISTORY_EXTENSIONS = [CapsuleHistory()]
