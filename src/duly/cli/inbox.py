"""Commands for what waits for a person."""

import json

import click

from duly.cli import output
from duly.cli.options import Json, deployment, json_option, without_gc

_by = click.option("--by", help="Who decides. By default, your login name.")
_version = click.option(
    "--version", help="Answer only if the item is still as `duly inbox --json` showed it."
)
_note = click.option("--note", "--reason", help="Recorded with the decision.")


@click.command()
@json_option
@without_gc()
def inbox(as_json: bool) -> None:
    """List approvals and other questions, oldest first."""
    from duly.operations import inbox

    items = inbox.items(deployment().ledger)
    if as_json:
        return output.print_json(items)
    for item in items:
        click.echo(f"{click.style(item.id, bold=True)}  {item.name}  {output.plain(item.question)}")
        expires = f", expires {output.time_text(item.expires_at)}" if item.expires_at else ""
        run = f"run {item.run}, " if item.run else ""
        times = f"{item.count:,} times " if item.count > 1 else ""
        click.echo(f"  {run}{times}since {output.time_text(item.created_at)}{expires}")
        if item.draft is not None:
            click.echo("  | " + output.value_text(item.draft).replace("\n", "\n  | "))
        click.echo(f"  approve: {item.if_approved}; reject: {item.if_rejected}\n")
    return None if items else click.echo("Nothing is waiting for you.")


@click.command()
@click.argument("item", metavar="ID")
@click.option("--edit", help="The draft to go on with: text for a text draft, else JSON; or @FILE.")
@_by
@_note
@_version
@json_option
def approve(
    item: str,
    edit: str | None,
    by: str | None,
    note: str | None,
    version: str | None,
    as_json: bool,
) -> None:
    """Say yes to an item in the inbox. ID may also be its run's."""
    from duly.operations import inbox

    here = deployment()
    found = inbox.find(here.ledger, item, version)
    draft: object = inbox.UNEDITED
    if edit is not None:
        draft = _text(edit) if isinstance(found.draft, str) else Json().convert(edit, None, None)
    inbox.decide(here, found, approved=True, by=by, note=note, edit=draft)
    output.print_json(found) if as_json else click.echo(f"Approved: {found.if_approved}.")


@click.command()
@click.argument("item", metavar="ID")
@_by
@_note
@_version
@json_option
def reject(item: str, by: str | None, note: str | None, version: str | None, as_json: bool) -> None:
    """Say no to an item in the inbox. ID may also be its run's."""
    from duly.operations import inbox

    here = deployment()
    found = inbox.find(here.ledger, item, version)
    inbox.decide(here, found, approved=False, by=by, note=note)
    output.print_json(found) if as_json else click.echo(f"Rejected: {found.if_rejected}.")


def _text(edit: str) -> str:
    """Read an edited text draft: plain text, @FILE, or a JSON string as a script would send it."""
    try:
        if edit.startswith("@"):
            with click.open_file(edit[1:], encoding="utf-8-sig") as file:
                return str(file.read())
        return str(json.loads(edit)) if edit.startswith('"') else edit
    except json.JSONDecodeError:
        return edit
    except (OSError, UnicodeDecodeError) as error:
        raise click.BadParameter(f"{edit[1:]} cannot be read as UTF-8 text: {error}") from None
