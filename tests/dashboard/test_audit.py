"""Every change is recorded with who made it, and through which interface."""

import getpass

from duly import approval, flow
from duly.operations import audit, runs


def trail(deployment):
    return [(x.by, x.via, x.action, x.name) for x in audit.changes(deployment)][::-1]


def test_the_dashboard_records_who_is_signed_in(dashboard):
    dashboard.jobs('[backup]\ncommand = "true"\nevery = "1h"')
    dashboard.post("/jobs/backup", do="pause")
    assert trail(dashboard.deployment) == [("ada", "dashboard", "job.pause", "backup")]


def test_an_operation_records_the_actor_of_its_context_and_only_if_it_changed_something(dashboard):
    run = runs.find(dashboard.ledger, dashboard.kit.run(flow("asks", approval("Go?")), 1).id)
    with audit.acting_as("bo", "telegram"):
        assert runs.cancel(dashboard.ledger, run)
        assert not runs.cancel(dashboard.ledger, run)
        runs.retry(dashboard, runs.find(dashboard.ledger, run["id"]))
    dashboard.kit.settle()
    dashboard.kit.approve(run["id"])
    assert trail(dashboard.deployment) == [
        ("bo", "telegram", "run.cancel", "asks"),
        ("bo", "telegram", "run.retry", "asks"),
        ("test", "python", "inbox.approve", "asks"),
    ]


def test_an_edit_with_no_ledger_is_recorded_without_starting_one(private_site):
    private_site.duly("add", "backup", "--command", "true")
    [change] = private_site.json("audit", "backup", "--action", "job")
    assert (change["by"], change["via"], change["action"]) == (getpass.getuser(), "cli", "job.add")
    assert not (private_site.root / ".duly/data").exists()
