"""What jobs add to a Celery app: the scheduler, `flow(cron=...)`, and `celery call JOB`."""

from collections.abc import Collection, Mapping
from pkgutil import resolve_name

from celery import signals
from celery.beat import Service

from duly.celery.engine import Engine
from duly.celery.extensions import AppExtension
from duly.config.snapshot import Faults, Snapshot
from duly.errors import DefinitionError
from duly.jobs import dynamic
from duly.jobs.policy import JobPolicy
from duly.jobs.registry import JobRegistry
from duly.ledger import NewRun

_SCHEDULER = "duly.schedule.scheduler"  # by name, since only beat needs RedBeat


class Jobs(AppExtension):
    def install(self, engine: Engine) -> None:
        def on_beat(sender: Service, **_: object) -> None:
            if sender.app is engine.app and engine.has_ledger:
                resolve_name(_SCHEDULER).run_beside(engine.app)

        if engine.workspace:
            engine.app.add_defaults(lambda: {"beat_scheduler": f"{_SCHEDULER}:Scheduler"})
        else:  # an adopted app keeps the scheduler that it has
            signals.beat_init.connect(on_beat, weak=False)

    def check_flow(self, name: str, options: Mapping[str, object]) -> None:
        if options.keys() & {"cron", "every"}:
            JobPolicy.parse({"flow": name, **options}, f"Flow {name!r}")
        elif misplaced := [key for key in options if key in JobPolicy.model_fields]:
            raise DefinitionError(
                f"Flow {name!r}: {', '.join(misplaced)} is for a schedule. Add `cron` or `every`."
            )

    def check_files(self, engine: Engine, files: Snapshot) -> Faults:
        return JobRegistry.of(engine, files).faults

    def prepare_run(self, engine: Engine, name: str, value: object) -> NewRun | None:
        files = JobRegistry.read(engine)
        if not (job := files.find(name)):
            job = files.with_dynamic(dynamic.family(engine.ledger.connection, name)).find(name)
        return job.prepare_run(engine, value) if job else None

    def known_names(self, engine: Engine) -> tuple[Collection[str], list[str]]:
        registry = JobRegistry.read(engine)
        return registry.jobs, registry.problems


APP_EXTENSIONS = [Jobs()]
