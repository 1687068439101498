"""Commands that set duly up on this host, run it, and check it."""

import os
import sys
from pathlib import Path
from typing import Literal

import click

from duly.cli import HelpSection, output
from duly.cli.options import Seconds, deployment, json_option, without_gc
from duly.local.run_commands import retry, run
from duly.local.trial_command import trial
from duly.web.commands import host_option, port_option

_TROUBLES = 10  # that `status` prints


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def init(folder: Path) -> None:
    """Make a folder a workspace, with an example flow."""
    from duly.local.init import init

    written = init(folder)
    for name in written:
        click.echo(f"wrote {folder / name}")
    change = "" if folder == Path() else f"cd {folder} && "
    tip = f"Next: {change}duly run example --follow" if "flows/example.py" in written else ""
    click.echo(tip or f"{folder.resolve()} is a workspace.")


@click.command()
def demo() -> None:
    """Watch a scheduled run survive kill -9 of a worker."""
    from duly.cli.drawing import print_progress
    from duly.local.demo import demo

    demo(click.echo, print_progress)


@click.command()
@click.option("--workers", type=click.IntRange(1), default=1, show_default=True)
@click.option(
    "-c", "--concurrency", type=click.IntRange(1), help="Sync steps at once in each worker."
)
@click.option(
    "-Q", "--queues", help="Serve only these, separated by commas. By default, all in use."
)
@host_option
@port_option
@click.option(
    "--reload/--no-reload", default=True, help="Take up changes to flows/, workers/ and .env."
)
def up(
    workers: int,
    concurrency: int | None,
    queues: str | None,
    host: str,
    port: int | None,
    reload: bool,
) -> None:
    """Run the server, workers, beat and web until Ctrl-C."""
    from duly.local.up import up

    names = queues.split(",") if queues else None
    up(deployment(), click.echo, workers, concurrency, names, host, port, reload=reload)


@click.command()
@json_option
@without_gc()
def status(as_json: bool) -> None:
    """Say what is running, and which jobs are in trouble.

    Exits 1 if any is, if their files have a fault, or unless a worker and beat are running.
    """
    from duly.jobs.health import health

    now = health(deployment().ledger)
    troubles, fault = now.troubles, now.fault
    workers = [
        ("worker", f"{w.name}, pid {w.pid}, queues {', '.join(w.queues)}, steps running {w.steps}")
        for w in now.workers
    ]
    rows = [
        ("ledger", f"{now.server['version']} at {now.server['url']}"),
        *(workers or [("worker", "none is running; `duly up` starts one")]),
        ("beat", "running" if now.beat else "not running, so no job fires"),
        ("runs", f"{now.runs:,} in Redis, {now.open:,} not ended, {now.inbox:,} in the inbox"),
        *([("faulty", output.one_line(fault, 400))] if fault else []),
        *([("warning", now.hold)] if now.hold else []),
        *(("warning", f"no worker knows {lack}; {lack.count:,} waiting") for lack in now.unserved),
        *(
            (output.state_text(x.state), output.one_line(f"{x.name}: {x}", 400))
            for x in troubles[:_TROUBLES]
        ),
    ]
    if more := len(troubles[_TROUBLES:]):
        rows.append(("", f"and {more:,} more; `duly list` has all"))
    output.print_json(now) if as_json else output.print_table([], rows)
    raise click.exceptions.Exit(0 if now.ready and not (troubles or fault) else 1)


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the set-up, and give a fix for each fault. Exits 1 on an error."""
    from duly.operations.checks import doctor

    findings = doctor(deployment())
    if as_json:
        output.print_json(findings)
    else:
        lines = (
            (x, output.plain(x.message) + (f" Fix: {x.fix}" if x.fix else "")) for x in findings
        )
        output.print_table([], ((output.state_text(x.level), x.check, text) for x, text in lines))
    raise click.exceptions.Exit(any(finding.level == "error" for finding in findings))


@click.command()
@click.argument("up_options", metavar="[-- OPTIONS OF UP]", nargs=-1)
@click.option(
    "--format",
    "manager",
    type=click.Choice(["systemd", "launchd"]),
    default="launchd" if sys.platform == "darwin" else "systemd",
    show_default=True,
)
@click.option(
    "--system/--user",
    default=os.getuid() == 0,
    help="Under the system's manager, as for root by default, or under your own.",
)
@click.option(
    "--stop-timeout",
    type=Seconds(),
    default="16m",
    show_default=True,
    help="How long running steps have to finish.",
)
@click.option(
    "-o",
    "--output",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write it, or - to print it. By default, in .duly.",
)
@json_option
def service(
    up_options: tuple[str, ...],
    manager: Literal["systemd", "launchd"],
    system: bool,
    stop_timeout: float,
    file: Path | None,
    as_json: bool,
) -> None:
    """Write the systemd or launchd unit for `duly up`.

    It prints the commands that turn the unit on and off, and runs none. The unit runs as you, with
    the present PATH and no other variable of your shell, so put those in .env. Under launchd the
    output goes to .duly/logs/up.log.
    """
    from duly.local.service import write_service

    up.make_context("duly up", list(up_options))  # a wrong option must not wait for the first start
    printed = file == Path("-")
    file = None if printed else file
    written = write_service(deployment(), manager, up_options, stop_timeout, file, system=system)
    if as_json or printed:
        output.print_json(written) if as_json else click.echo(written.text, nl=False)
        return
    click.echo("\n  ".join([f"Wrote {written.file}. To turn it on:", *written.enable]))
    click.echo("\n  ".join(["To turn it off again:", *written.disable]))
    for note in written.notes:
        output.note(note)


COMMANDS = [
    HelpSection("Start", [init, demo, up], 10),
    HelpSection("Start", [status, doctor], 12),
    HelpSection("Moving", [service], 31),
    HelpSection("Runs", [run], 40),
    HelpSection("Runs", [retry], 42),
    HelpSection("Upkeep", [trial], 71),
]
