"""Closes Django's database connections after an async step.

Celery's Django support does that for sync steps, through signals. It cannot reach the connections
of async ones, which belong to the thread in which `sync_to_async` runs their queries.
"""

import os
from collections.abc import Awaitable, Callable
from typing import Any

from kombu.utils.imports import symbol_by_name

Function = Callable[..., Awaitable[Any]]


def with_own_connections(function: Function) -> Function:
    """Give each call a thread for its queries, as Django gives each request. Else, do nothing."""
    if not os.environ.get("DJANGO_SETTINGS_MODULE"):  # what turns on Celery's own support
        return function
    own_thread: Any = symbol_by_name("asgiref.sync:ThreadSensitiveContext")
    sync_to_async: Any = symbol_by_name("asgiref.sync:sync_to_async")
    connections: Any = symbol_by_name("django.db:connections")

    async def call(*args: object, **kwargs: object) -> Any:
        async with own_thread():
            try:
                return await function(*args, **kwargs)
            finally:
                await sync_to_async(connections.close_all)()

    return call


def closing_connections(function: Function) -> Function:
    """After each call, close the connections of its thread, as Celery does after a task."""
    if not os.environ.get("DJANGO_SETTINGS_MODULE"):
        return function
    connections: Any = symbol_by_name("django.db:connections")

    def call(*args: object, **kwargs: object) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            connections.close_all()

    return call
