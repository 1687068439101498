"""Commands for hooks and their events, and for moving a job from a schedule to a hook."""

import click

from duly.cli import HelpSection, output
from duly.cli.options import Days, Seconds, deployment, json_option


@click.command()
@json_option
def hooks(as_json: bool) -> None:
    """List the hooks, and say why any is off."""
    from duly.hooks import overview
    from duly.web import address

    views = overview.hooks(here := deployment())
    if as_json:
        return output.print_json(views)
    if not views:
        return output.note("No hook is declared. Add [hooks.NAME] to a file in policies/.")
    rows = [
        (x.name, x.auth, x.state, ", ".join(x.jobs) or "-", f"{x.backlog:,}", x.reason or "")
        for x in views
    ]
    output.print_table(["HOOK", "AUTH", "STATE", "JOBS", "BACKLOG", ""], rows)
    url = address.find(here.workspace)
    return output.note(f"POST {url}/hooks/NAME" if url else "`duly up` serves those that are on.")


@click.command()
@click.argument("hook", required=False)
@click.argument("id", required=False)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@json_option
def events(hook: str | None, id: str | None, limit: int, as_json: bool) -> None:
    """List the events that have come, or show one with its payload."""
    from duly.hooks import events, overview

    here = deployment()
    if hook and id:
        views = [events.show(here.ledger, hook, id)]
    else:
        views = events.recent(here.ledger, hook, limit) if here.has_history else []
    if hook and not views:
        overview.router_of(here, hook)  # raises for an unknown hook
    if as_json:
        return output.print_json(views[0] if id else views)
    rows = []
    for x in views:
        lead = (
            output.time_text(x.received_at),
            x.hook,
            output.one_line(x.id),
            x.source,
            x.admission,
        )
        runs = [(output.state_text(run.state), run.delivery, run.run) for run in x.runs]
        rows += [(*lead, *run) for run in runs or [("-", "-", output.one_line(x.reason) or "-")]]
    header = ["RECEIVED", "HOOK", "ID", "BY", "ADMISSION", "EXECUTION", "DELIVERY", "RUN"]
    output.print_table(header, rows) if rows else output.note("No event has come.")
    return click.echo(output.value_text(views[0].payload)) if id else None


@click.command()
@click.argument("hook")
@click.argument("ids", nargs=-1, required=True)
@json_option
def replay(hook: str, ids: tuple[str, ...], as_json: bool) -> None:
    """Run a hook's jobs again for stored events. Each event keeps its earlier runs.

    A payload over 2 KiB moves to history with its first run, so this host must reach the history.
    """
    from duly.hooks import events, overview

    here = deployment()
    overview.router_of(here, hook)  # raises for an unknown hook
    for id in ids:  # check them all first, so that a mistyped id replays none
        events.show(here.ledger, hook, id)
    runs = [run for id in dict.fromkeys(ids) for run in events.replay(here, hook, id)]
    output.print_json(runs) if as_json else click.echo("\n".join(runs))


@click.command()
@click.argument("hook")
@click.option("--since", type=Seconds(needs_unit=True), default="7d", show_default=True)
@json_option
def compare(hook: str, since: float, as_json: bool) -> None:
    """Compare a hook's receipts with its poll's. Exits 1 unless they agree."""
    from duly.config.durations import in_words
    from duly.hooks.cutover import compare

    found = compare(deployment(), hook, since)
    sooner = found.lead_seconds
    lead = f"the hook had them {in_words(round(sooner, 1))} sooner" if sooner and sooner > 0 else ""
    lists = {
        "only the hook": found.hook_only,
        "only the poll": found.poll_only,
        "not yet polled": found.pending,
    }
    rows = [("both", f"{found.both:,}", lead)]
    rows += [(x, f"{len(ids):,}", output.one_line(", ".join(ids))) for x, ids in lists.items()]
    output.print_json(found) if as_json else output.print_table([], rows)
    raise click.exceptions.Exit(not found.agree)


@click.command()
@click.argument("hook")
@click.option("--back", is_flag=True, help="Put the hook in shadow, and resume the poll.")
@json_option
def cutover(hook: str, back: bool, as_json: bool) -> None:
    """Take a hook out of shadow, and pause the job that polls for it.

    It starts what came since the last poll that worked. The ledger keeps the choice, and no file
    changes.
    """
    from duly.hooks import cutover as hooks

    done = (hooks.cut_back if back else hooks.cutover)(deployment(), hook)
    if as_json:
        return output.print_json(done)
    lines = [f"{hook} is in shadow." if back else f"{hook} is live."]
    lines += [f"{'Resumed' if back else 'Paused'} {job}." for job in done.pollers]
    if done.started:
        lines.append(f"Started what came since the last poll: {', '.join(done.started)}.")
    if back and not done.pollers:
        lines.append("No job polls for it, so its events are only recorded.")
    return click.echo("\n".join(lines))


@click.command()
@click.argument("name", required=False)
@click.option("--days", type=Days(1), default=30, show_default=True)
@json_option
def advise(name: str | None, days: int, as_json: bool) -> None:
    """Say which scheduled jobs would do better with another schedule, or with a hook.

    It reads up to 1,000 runs of each, and advises `batch` if many timed out, `gate` if empty runs
    cost money or time, `event` if a frequent poll mostly finds nothing, `slow` if nine runs in ten
    are empty, and otherwise `keep`.
    """
    from duly.config.durations import in_words
    from duly.hooks.advice import advise

    found = advise(deployment(), name, days)
    if as_json:
        return output.print_json(found)
    rows = [
        (
            x.job,
            f"{x.runs:,}",
            f"{x.empty_share:.0%}",
            "unknown" if x.empty_cost_usd is None else f"${x.empty_cost_usd:,.2f}",
            in_words(round(x.empty_seconds)),
            in_words(round(x.delay_seconds)) if x.delay_seconds else "-",
            x.advice,
            x.why,
        )
        for x in found
    ]
    header = ["JOB", "RUNS", "EMPTY", "THEIR COST", "THEIR TIME", "DELAY", "ADVICE", "WHY"]
    return output.print_table(header, rows) if rows else output.note("No job has a schedule.")


COMMANDS = [HelpSection("Events", [hooks, events, replay, compare, cutover, advise], 50)]
