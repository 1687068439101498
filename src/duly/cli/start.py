"""Commands for starting out, and for seeing what is running."""

from pathlib import Path
from typing import Any

import click

from duly.cli import output
from duly.cli.options import deployment, json_option

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
)
port_option = click.option(
    "--port", type=click.IntRange(0, 65535), help="The web port: 8040 by default, 0 for any."
)


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def init(folder: Path) -> None:
    """Make a folder a workspace, with an example flow."""
    from duly.operations.start.init import init

    written = init(folder)
    for name in written:
        click.echo(f"wrote {folder / name}")
    change = "" if folder == Path() else f"cd {folder} && "
    tip = f"Next: {change}duly run example --follow" if "flows/example.py" in written else ""
    click.echo(tip or f"{folder.resolve()} is a workspace.")


@click.command()
def demo() -> None:
    """Watch a scheduled run survive kill -9 of a worker."""
    from duly.cli.drawing import narrate
    from duly.operations.start.demo import demo

    demo(click.echo, narrate)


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
def up(queues: str | None, **options: Any) -> None:
    """Run the server, workers, beat and web until Ctrl-C."""
    from duly.operations.processes.up import up

    up(deployment(), click.echo, queues=queues.split(",") if queues else None, **options)


@click.command()
@host_option
@port_option
@click.option("--hooks-only", is_flag=True, help="Serve no dashboard, as for an exposed port.")
@click.option("--fd", type=int, hidden=True)  # the socket that `duly up` holds
def web(host: str, port: int | None, hooks_only: bool, fd: int | None) -> None:
    """Serve webhooks and the dashboard, as a process of its own."""
    from duly.web.server import run

    run(deployment(), click.echo, host, port, fd, hooks_only=hooks_only)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Say what is running. Exits 1 unless a worker and beat are."""
    from duly.operations.processes.status import status

    now = status(deployment().ledger)
    workers = [
        ("worker", f"{w.name}, pid {w.pid}, queues {', '.join(w.queues)}, steps running {w.steps}")
        for w in now.workers
    ]
    rows = [
        ("ledger", f"{now.server['version']} at {now.server['url']}"),
        *(workers or [("worker", "none is running; `duly up` starts one")]),
        ("beat", "running" if now.beat else "not running, so no job fires"),
        ("runs", f"{now.runs:,} recorded, {now.open:,} not ended, {now.inbox:,} in the inbox"),
        *([("warning", now.hold)] if now.hold else []),
        *(("warning", f"no worker knows {lack}; {lack.count:,} waiting") for lack in now.unserved),
    ]
    output.print_json(now) if as_json else output.print_table([], rows)
    raise click.exceptions.Exit(0 if now.ready else 1)


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the set-up, and give a fix for each fault. Exits 1 on an error."""
    from duly.operations.upkeep.doctor import doctor

    findings = doctor(deployment())
    if as_json:
        output.print_json(findings)
    else:
        told = (
            (x, output.plain(x.message) + (f" Fix: {x.fix}" if x.fix else "")) for x in findings
        )
        output.print_table([], ((output.state_text(x.level), x.check, text) for x, text in told))
    raise click.exceptions.Exit(any(finding.level == "error" for finding in findings))


COMMANDS = [init, demo, up, web, status, doctor]
