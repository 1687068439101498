"""`duly audit`."""

from itertools import islice

import click

from duly.cli import completion, output
from duly.cli.options import Seconds, deployment, json_option, without_gc


@click.command()
@click.argument("name", required=False, shell_complete=completion.names)
@click.option("--by", help="Only this person's or this token's.")
@click.option("--action", help="Only such as job.pause, or job for all changes to jobs.")
@click.option("--since", type=Seconds(needs_unit=True), help="Only the last 2h, 7d, ...")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@json_option
@without_gc()
def audit(
    name: str | None,
    by: str | None,
    action: str | None,
    since: float | None,
    limit: int,
    as_json: bool,
) -> None:
    """List who changed what, by any interface, newest first.

    NAME is a job, a flow, an event, a token, or a run's id.
    """
    from duly.operations.audit import search

    found = list(islice(search(deployment(), name, by, action, since), limit))
    if as_json:
        return output.print_json(found)
    if not found:
        return click.echo("No changes match.")
    rows = (
        (
            output.time_text(x.at),
            *(output.one_line(y, 70) for y in (x.by, x.via, x.action, x.name, x.run, x.detail)),
        )
        for x in found
    )
    return output.print_table(("WHEN", "BY", "VIA", "ACTION", "NAME", "RUN", "DETAIL"), rows)
