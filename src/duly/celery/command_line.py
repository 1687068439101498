"""Adapts `celery call` and `celery result`, through Celery's hook for extra options."""

from collections.abc import Iterator
from contextlib import contextmanager

import click
from celery import Celery

from duly.celery import control
from duly.errors import DulyError


def install(app: Celery) -> None:
    """Celery adds each "preload" option to every command, and click always runs its callback."""
    option = click.Option(["--duly"], hidden=True, expose_value=False, callback=_before_command)
    app.user_options["preload"].add(option)


def _before_command(context: click.Context, *_: object) -> None:
    if context.command.name in ("call", "result", "purge"):
        context.with_resource(_one_line_errors())
    if context.command.name == "purge":
        control.purge_steps_too(context.obj.app)
    if context.command.name == "call":
        # Celery would send the name unchecked, but a flow must be imported to start a run of it.
        context.obj.app.loader.import_default_modules()


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except DulyError as error:
        shown = click.ClickException(str(error))
        shown.exit_code = error.exit_code  # type: ignore[misc]
        raise shown from None
