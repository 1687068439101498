"""The command that lets a person in to the dashboard."""

import click

from duly.cli import output
from duly.cli.options import deployment, json_option


@click.command()
@click.option("--url", help="Where your browser reaches it, if it runs on another host.")
@click.option(
    "--as", "person", metavar="NAME", help="Whose decisions. By default, your login name."
)
@click.option("--sign-out-all", is_flag=True, help="End every browser's session instead.")
@json_option
def dashboard(url: str | None, person: str | None, sign_out_all: bool, as_json: bool) -> None:
    """Print a link that signs a browser in to the dashboard."""
    from duly.operations.processes import sign_in

    if sign_out_all:
        deployment().ledger.sessions.close_all()
        return output.print_json({}) if as_json else click.echo("Every browser is signed out.")
    link = sign_in.link(deployment(), url, person)
    if as_json:
        return output.print_json(link)
    click.echo(link.url)
    return output.note(f"It works once, for {link.expires_in // 60} minutes.")
