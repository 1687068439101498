"""How the `verify` and `report` stages appear in `duly show`, and how a job's run is retried."""

from collections.abc import Iterable

from duly.graph import Graph
from duly.jobs.current import job_registry
from duly.jobs.stage_names import CHECK_RESULTS, REPORT, VERIFY
from duly.ledger import Ledger, RunRecord, StepRecord
from duly.operations.deployment import Deployment, HasEngine
from duly.operations.views import RunExtension, StepView


class _Stages(RunExtension):
    def describe_step(
        self, ledger: Ledger, run: RunRecord, step: StepRecord, view: StepView
    ) -> None:
        succeeded = step.get("state") == "succeeded"
        if view.name == REPORT and succeeded:
            view.note = "nothing to report"
            if made := ledger.values.read(run["id"], step["output"]):
                view.note = made["path"] or made.get("fault") or "kept in the ledger only"
        elif view.name == VERIFY and succeeded:
            view.checks = ledger.values.read(run["id"], step["output"]) or []
        elif view.name == VERIFY:
            error = ledger.values.read(run["id"], step.get("error")) or {}
            if error.get("type") == "CheckFailed":
                generation = step.get("input_generation", 0)
                view.checks = ledger.values.checkpoint(
                    run["id"], view.address, generation, CHECK_RESULTS
                )

    def mended_graph(self, deployment: HasEngine, run: RunRecord) -> Graph | None:
        if "job" not in run or run.keys() & {"sample", "shadow"}:  # those have other stages
            return None
        from duly.jobs.mending import mended_graph

        return mended_graph(job_registry(deployment, fresh=True), run)

    def run_names(self, deployment: Deployment) -> Iterable[str]:
        from duly.celery.flows import flow_names

        return [*job_registry(deployment).jobs, *flow_names()]


RUN_EXTENSIONS = [_Stages()]
