"""`duly token` and `duly mcp`."""

import os
from typing import TYPE_CHECKING

import click

from duly import extras
from duly.cli import HelpSection, completion, output
from duly.cli.options import Seconds, deployment, json_option
from duly.errors import UsageError

if TYPE_CHECKING:
    from duly.api.tokens import Scope

_SCOPES = click.Choice(["read", "run", "manage"])
_SCOPE_HELP = "run also starts, cancels and retries; manage also changes jobs"
_flows = click.option(
    "--flow",
    "flows",
    metavar="NAME",
    multiple=True,
    shell_complete=completion.names,
    help="Hold it to this flow or job. Repeat it for more.",
)


@click.group()
def token() -> None:
    """Create, list and revoke tokens for the HTTP API."""


@token.command()
@click.argument("name")
@click.option("--scope", type=_SCOPES, required=True, help=f"{_SCOPE_HELP}, and approves.")
@_flows
@click.option("--expires", type=Seconds(needs_unit=True), help="After 12h, 90d, ... Else never.")
@click.option("--rate", help='The most requests, such as "10/s" or "100/m".')
@click.option("--agent", is_flag=True, help="Let it use only MCP, which cannot approve anything.")
@json_option
def create(
    name: str,
    scope: "Scope",
    flows: tuple[str, ...],
    expires: float | None,
    rate: str | None,
    agent: bool,
    as_json: bool,
) -> None:
    """Print a new token. It cannot be shown again."""
    from duly.api import routes, tokens
    from duly.operations import runs

    here = deployment()
    grant = tokens.Grant(name=name, scope=scope, flows=flows, agent=agent)
    secret, made = tokens.create(here.ledger, grant, rate, expires)
    (here.workspace.private().parent / routes.IN_USE).touch()
    output.print_json({"token": secret} | vars(made)) if as_json else click.echo(secret)
    for flow in sorted(set(flows) - set(runs.defined_names(here))) if flows else ():
        output.note(f"No job or flow is named {flow!r} yet.{runs.hint_for(here, flow)}")


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens, without their secrets."""
    from duly.api import tokens

    ledger = deployment().ledger
    found, now = tokens.listed(ledger), ledger.history.now()
    if as_json:
        return output.print_json([vars(x) | {"state": x.state(now)} for x in found])
    if not found:
        return click.echo("No tokens, so the API is closed. `duly token create` makes one.")
    rows = (
        (
            x.name,
            x.scope + ", agent" * x.agent,
            ", ".join(x.flows) or "all",
            x.rate or "-",
            output.time_text(x.expires_at),
            x.state(now),
        )
        for x in found
    )
    return output.print_table(("NAME", "SCOPE", "FLOWS", "RATE", "EXPIRES", "STATE"), rows)


@token.command()
@click.argument("name")
@json_option
def revoke(name: str, as_json: bool) -> None:
    """Stop a token from working, at once."""
    from duly.api import tokens

    revoked = tokens.revoke(deployment().ledger, name)
    output.print_json(revoked) if as_json else click.echo(f"Token '{name}' revoked.")


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False))
@click.option("--as", "name", default="agent", show_default=True, help="Who `duly audit` names.")
@click.option("--scope", type=_SCOPES, default="manage", show_default=True, help=f"{_SCOPE_HELP}.")
@_flows
@click.option("--no-approval", is_flag=True, help="Apply its changes to jobs without asking you.")
def mcp(
    folder: str | None, name: str, scope: "Scope", flows: tuple[str, ...], no_approval: bool
) -> None:
    """Serve a workspace to an agent, as MCP tools on stdio."""

    if not extras.is_installed("mcp"):
        raise UsageError(f"MCP needs its SDK. Run `{extras.install_command('mcp')}`.")
    from duly.api import mcp_server
    from duly.api.caller import Caller, Service
    from duly.api.tokens import Grant

    cwd, env = os.getcwd(), dict(os.environ)
    os.chdir(folder or ".")
    grant = Grant(name=name, scope=scope, flows=flows)
    caller = Caller(Service(deployment()), grant, is_agent=True)
    mcp_server.over_stdio(caller, cwd, env, needs_approval=not no_approval)


COMMANDS = [HelpSection("People", [token, mcp], 65)]
