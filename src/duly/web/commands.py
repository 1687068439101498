"""Commands that start the web process, and sign a browser in to its dashboard."""

import click

from duly.cli import HelpSection, output
from duly.cli.options import deployment, json_option

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
)
port_option = click.option(
    "--port", type=click.IntRange(0, 65535), help="The web port: 8040 by default, 0 for any."
)


@click.command()
@host_option
@port_option
@click.option(
    "--hooks-only", is_flag=True, help="Serve no dashboard or API, as for an exposed port."
)
@click.option("--fd", type=int, hidden=True)  # the socket that `duly up` holds
def web(host: str, port: int | None, hooks_only: bool, fd: int | None) -> None:
    """Serve webhooks, the dashboard and the API, as a process of its own.

    Any number can share a ledger. It follows edits to policies/, beat/ and .env, and needs a restart
    for new Python code or a new DULY_WEB_URL.
    """
    from duly.web.server import run

    run(deployment(), click.echo, host, port, fd, hooks_only=hooks_only)


@click.command()
@click.option("--url", help="Where your browser reaches it, if it runs on another host.")
@click.option(
    "--as", "person", metavar="NAME", help="Whose decisions. By default, your login name."
)
@click.option("--sign-out-all", is_flag=True, help="End every session and unused link instead.")
@json_option
def dashboard(url: str | None, person: str | None, sign_out_all: bool, as_json: bool) -> None:
    """Print a link that signs a browser in to the dashboard."""
    from duly.web import sign_in
    from duly.web.sessions import Sessions

    if sign_out_all:
        Sessions(deployment().ledger.connection).close_all()
        return output.print_json({}) if as_json else click.echo("Every browser is signed out.")
    link = sign_in.link(deployment(), url, person)
    if as_json:
        return output.print_json(link)
    click.echo(link.url)
    return output.note(f"It works once, for {link.expires_in // 60} minutes.")


COMMANDS = [HelpSection("Start", [web], 11), HelpSection("Start", [dashboard], 13)]
