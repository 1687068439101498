"""The command that removes the capsules of ended runs."""

import click

from duly.cli import HelpSection, output
from duly.cli.options import deployment, json_option


@click.command()
@click.argument("runs", metavar="[RUN or JOB]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="List them, and remove nothing.")
@json_option
def clean(runs: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Remove the capsules that ended runs have left, with their branches.

    A branch with work that was never pushed stays if its run succeeded, failed only in delivery, or
    is unknown to the ledger. If such a run does its work again, the old commits go to the branch
    BRANCH-was-COMMIT.
    """
    from duly.capsules import cleaning

    found = cleaning.clean(deployment(), runs, dry_run=dry_run)
    if as_json:
        output.print_json(found)
    elif not found:
        click.echo("This host has no capsules to remove.")
    for each in () if as_json else found:
        verb = (
            "Removed" if each.removed else "Kept" if each.in_use or each.error else "Would remove"
        )
        remark = each.error or (f"its work stays on {each.branch}" if each.branch_kept else None)
        about = f"run {each.run}, {each.state}" + f"; {remark}" * bool(remark)
        click.echo(output.plain(f"{verb} {each.path} ({about})"))
    raise click.exceptions.Exit(any(each.error for each in found))


COMMANDS = [HelpSection("Upkeep", [clean], 71)]
