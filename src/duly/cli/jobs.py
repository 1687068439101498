"""Commands for jobs."""

import click

from duly.cli import output
from duly.cli.options import deployment, json_option


@click.command("list")
@json_option
def list_jobs(as_json: bool) -> None:
    """Say what runs when, and how it last went."""
    from duly.operations import jobs

    here = deployment()
    views = jobs.overview(here)
    rows = [
        (
            view.name,
            view.schedule,
            output.time_text(view.next_run),
            output.time_text(view.last_run.created_at if view.last_run else None),
            output.state_text(view.last_run.state) if view.last_run else "",
        )
        for view in views
    ]
    if as_json:
        output.print_json(views)
    elif rows:
        output.print_table(("NAME", "SCHEDULE", "NEXT RUN", "LAST RUN", "OUTCOME"), rows)
    elif not here.catalogue.problems:
        click.echo("No jobs or flows yet. Jobs go in beat/*.toml, and flows in flows/.")
    for problem in here.catalogue.problems:
        output.note(f"Error: {problem}")
    raise click.exceptions.Exit(2 if here.catalogue.problems else 0)


COMMANDS = [list_jobs]
