"""How a capsule's steps appear in `duly show`, and when `retry --from` needs a new capsule.

The steps' names are defined here because the steps import Celery, and reading a run must not.
"""

from collections.abc import Iterable
from pathlib import PurePath

from duly.ledger import Ledger, RunRecord, StepRecord
from duly.operations.views import RunExtension, StepView

CAPSULE, RELEASE = "duly.capsule", "duly.release"


class _Capsules(RunExtension):
    def describe_step(
        self, ledger: Ledger, run: RunRecord, step: StepRecord, view: StepView
    ) -> None:
        if view.name not in (CAPSULE, RELEASE) or step.get("state") != "succeeded":
            return
        made = ledger.values.read(run["id"], step["output"])
        if view.name == RELEASE:
            view.note = f"its work is on the branch {made}" if made else None
        elif made["branch"] and made["start"]:
            view.note = f"branch {made['branch']}, from {made['base']} at {made['start'][:7]}"
        else:
            view.note = str(PurePath(*PurePath(made["path"]).parts[-4:]))

    def also_redo(self, ledger: Ledger, run: RunRecord, step: str) -> Iterable[str]:
        """Make the capsule anew, unless its work has finished and `step` comes after the work."""
        if "work" not in (rewind := run.get("rewind", {})):
            return ()
        graph = ledger.graphs.load(run["graph"])
        later = {graph.positions[n].node.name for n in list(graph.walk(int(rewind["work"])))[1:]}
        found = ledger.history.fields(run["id"], "step", [rewind["to"], rewind["work"]])
        capsule, work = (found.get(rewind[key], {}) for key in ("to", "work"))
        # Work that succeeded in an earlier capsule has left nothing in this one.
        is_current = work.get("input_generation", 0) >= capsule.get("input_generation", 0)
        finished = work.get("state") == "succeeded" and is_current
        return () if finished and step in later else [rewind["to"]]


RUN_EXTENSIONS = [_Capsules()]
