"""The page behind an alert's link. Only a POST does anything, so a link's preview cannot."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from duly.chat import choices, links
from duly.chat.settings import ChatSettings
from duly.config.snapshot import current_snapshot
from duly.delivery.extensions import ItemRef
from duly.errors import DulyError, Full, Stale, Unavailable, UsageError
from duly.operations import audit, inbox
from duly.operations.deployment import Deployment
from duly.secrets import redact, redact_value
from duly.web.app import Site
from duly.web.dashboard.rendering import TEMPLATES
from duly.web.pages.inbox import typed_edit

_FORM_BYTES = 4 * 2**20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",  # the address is the secret
    "X-Content-Type-Options": "nosniff",
    "X-Robots-Tag": "noindex",
}


def build(site: Site) -> ASGIApp:
    deployment = site.deployment

    async def page(request: Request) -> Response:
        try:
            link = await run_in_threadpool(_read, deployment, request.path_params["token"])
            if not link:
                return _page(404, "This link has expired, or is not whole. See `duly inbox`.")
            body = bytearray()
            async for chunk in request.stream():
                body += chunk
                if len(body) > _FORM_BYTES:
                    return _page(413, "That is too large. Nothing was done.")
            fields = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
            form = dict(fields) if request.method == "POST" else None
            return await run_in_threadpool(_respond, deployment, *link, form)
        except (Unavailable, Full):  # its message may have the ledger's address
            return _page(503, "duly cannot reach its ledger. Try again in a minute.")

    return Router([Route(links.PATH + "{token}", page, methods=["GET", "POST"])])


def _read(deployment: Deployment, token: str) -> tuple[str, list[ItemRef]] | None:
    link = links.read(deployment.ledger.connection, token)
    is_on = link and current_snapshot(deployment.workspace).settings.of(ChatSettings).approval_links
    return link if is_on else None


def _respond(
    deployment: Deployment, channel: str, refs: list[ItemRef], form: Mapping[str, str] | None
) -> Response:
    status, said, ledger = 200, None, deployment.ledger
    if form is not None:
        try:
            with audit.acting_as(f"the link sent to {channel}", "link"):
                said = _act(deployment, refs, form)
        except (Unavailable, Full):
            raise
        except DulyError as error:
            status, said = 409 if isinstance(error, Stale) else 400, redact(str(error))
    shown = [choices.current(ledger, x, previews=True) or choices.outcome(ledger, x) for x in refs]
    return _page(status, said, shown=shown, typed=form if status == 400 else {})


def _act(deployment: Deployment, refs: list[ItemRef], form: Mapping[str, str]) -> str:
    about = {str(index): x for index, x in enumerate(refs)}.get(form.get("item", ""))
    if not about:
        raise UsageError("Answer with one of the page's buttons.")
    now, action = choices.current(deployment.ledger, about), form.get("do", "")
    if not now:
        raise Stale("This has been answered already, or has expired. Nothing was done.")
    if form.get("stamp") != now.stamp or action not in now.actions:
        raise Stale("This has changed since it was shown, so nothing was done. Read it again.")
    edit = inbox.UNEDITED
    if action == choices.APPROVE and "draft" in form:
        edit = typed_edit(now.item, form["draft"])
    choices.act(deployment, now.item, action, edit)
    return now.done(action, edited=edit is not inbox.UNEDITED)


def _page(status: int, said: str | None, **more: object) -> Response:
    html = TEMPLATES.get_template("answer.html").render(said=said, redacted=redact_value, **more)
    return HTMLResponse(html.encode(errors="replace"), status, _HEADERS)
