"""Reads one site over HTTP. No link, sitemap or redirect can lead a request to another host."""

import string
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from html.parser import HTMLParser
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

MAX_BYTES = 5 * 2**20  # of a page; the rest is not read
TIMEOUT_SECONDS = 15
_TRY_LATER = {408, 429, 502, 503, 504}


@dataclass
class Response:
    url: str  # after redirects
    status: int
    is_html: bool = False
    text: str = ""


def fetch(url: str) -> Response:
    """Get a URL, with its text if it is HTML or XML. Raise ConnectionError for what may pass."""
    request = Request(url, headers={"User-Agent": "duly-seo-audit"})
    try:
        with build_opener(_StayOnSite).open(request, timeout=TIMEOUT_SECONDS) as reply:
            kind = reply.headers.get_content_subtype()
            body = reply.read(MAX_BYTES) if kind.endswith(("html", "xml")) else b""
            try:
                text = body.decode(reply.headers.get_content_charset("utf-8"), "replace")
            except LookupError:
                text = body.decode(errors="replace")
            return Response(reply.url, reply.status, "html" in kind, text)
    except HTTPError as error:
        error.close()
        if error.code in _TRY_LATER:
            raise ConnectionError(f"{url} answers {error.code}.") from None
        return Response(url, error.code)
    except (OSError, HTTPException) as error:
        raise ConnectionError(f"{url} does not answer: {error}") from error


def on_site(page: str, references: Iterable[str], base: str = "") -> list[str]:
    """Resolve references, and return the distinct ones that are on `page`'s host and port."""
    host, found = urlsplit(page).netloc.lower(), set()
    for reference in {each.partition("#")[0].strip() for each in references}:
        with suppress(ValueError):  # not a URL at all
            url = urlsplit(urljoin(urljoin(page, base), reference))
            if url.scheme in ("http", "https") and url.netloc.lower() == host:
                plain = url._replace(netloc=host, path=url.path or "/", fragment="").geturl()
                found.add(quote(plain, safe=string.punctuation))
    return sorted(found)


class Document(HTMLParser):
    """A page's links within its site, and the `tags` that it fills in: title and named metas."""

    def __init__(self, response: Response) -> None:
        super().__init__()
        self.tags: set[str] = set()
        self._references: list[str] = []
        self._base, self._in_title, self._in_body = "", False, False
        with suppress(AssertionError):  # how html.parser refuses some broken declarations
            self.feed(response.text if response.is_html else "")
        self.links = on_site(response.url, self._references, self._base)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._in_body |= tag in ("body", "svg")  # an image can have a title of its own
        self._in_title = tag == "title" and not self._in_body
        values = {name: value.strip() for name, value in attrs if value}
        if tag == "a" and "href" in values:
            self._references.append(values["href"])
        elif tag == "base":
            self._base = values.get("href", "")
        elif tag == "meta" and values.get("content") and values.get("name", "").lower() != "title":
            self.tags.add(values.get("name", "").lower())

    def handle_endtag(self, tag: str) -> None:
        self._in_title = False

    def handle_data(self, data: str) -> None:
        if self._in_title and data.strip():
            self.tags.add("title")


class _StayOnSite(HTTPRedirectHandler):
    def redirect_request(self, request: Request, *details: Any) -> Request | None:
        stays = on_site(request.full_url, [details[-1]])
        return super().redirect_request(request, *details) if stays else None
