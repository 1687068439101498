"""Audit sites for broken links and missing meta tags, and rank what to fix.

Try it: duly run seo-audit --input '{"url": "http://127.0.0.1:8000/"}' --follow
"""

import os
from collections import defaultdict
from contextlib import suppress
from functools import partial
from xml.etree import ElementTree

from celery import chain, group
from pydantic import BaseModel, HttpUrl

from duly import ItemError, Skip, current_run, each, flow, step
from flows.web import Document, fetch, on_site

MAX_PAGES, MAX_LINKS, MAX_SITEMAPS = 1000, 5000, 20
BROKEN = 5  # what a fault weighs, for each page that has it
TAGS = {"title": 4, "description": 2, "viewport": 1}


class Page(BaseModel):
    url: str
    status: int
    missing: list[str]
    links: list[str]


class Link(BaseModel):
    url: str
    pages: list[str]


class Finding(BaseModel):
    advice: str
    weight: int
    pages: list[str]


@step
def list_sites(url: HttpUrl | None = None) -> list[str]:
    if not (sites := [str(url)] if url else os.environ.get("SEO_AUDIT_URLS", "").split()):
        raise Skip("set SEO_AUDIT_URLS in .env to the sites to audit, or give the run a url")
    return sites


@step(time_limit="15m", autoretry_for=(ConnectionError,), max_retries=3, retry_backoff=10)
def list_pages(url: HttpUrl) -> list[str]:
    home = fetch(str(url))
    if not home.is_html:
        raise ValueError(f"{url} answers {home.status} with no page. Give the home page's URL.")
    return sorted(read_sitemap(home.url) or crawl(home.url))[:MAX_PAGES]


@step(time_limit=60, autoretry_for=(ConnectionError,), max_retries=3, retry_backoff=2)
def check_page(url: str) -> Page:
    response = fetch(url)
    document = Document(response)
    missing = [tag for tag in TAGS if response.is_html and tag not in document.tags]
    listed = set(current_run().result(list_pages))  # each of these has a check of its own
    links = [link for link in document.links if link not in listed]
    return Page(url=url, status=response.status, missing=missing, links=links)


@step
def page_findings(pages: list[Page]) -> list[Finding]:
    lacking = {tag: [page.url for page in pages if tag in page.missing] for tag in TAGS}
    gone = [page.url for page in pages if page.status >= 400]
    return [
        Finding(advice="Restore, or take out of the sitemap", weight=BROKEN, pages=gone),
        *(Finding(advice=f"Add a {tag} tag", weight=TAGS[tag], pages=lacking[tag]) for tag in TAGS),
    ]


@step
def list_links(pages: list[Page]) -> list[Link]:
    """Gather links by target, so that one in the footer of every page is requested once."""
    sources = defaultdict(list)
    for page in pages:
        for link in page.links:
            sources[link].append(page.url)
    commonest = sorted(sources, key=lambda url: (-len(sources[url]), url))[:MAX_LINKS]
    return [Link(url=url, pages=sources[url]) for url in commonest]


@step(time_limit=60, autoretry_for=(ConnectionError,), max_retries=3, retry_backoff=2)
def check_link(link: Link) -> Finding | None:
    if (status := fetch(link.url).status) < 400:
        return None
    return Finding(advice=f"Fix the link to {link.url} ({status})", weight=BROKEN, pages=link.pages)


@step
def recommend(checks: tuple[list[Finding], list[Finding | None]]) -> str:
    (of_pages, of_links), pages = checks, current_run().result(list_pages)
    findings = [finding for finding in (*of_pages, *of_links) if finding and finding.pages]
    findings.sort(key=lambda finding: (-finding.weight * len(finding.pages), finding.advice))
    lines = [f"Pages checked: {len(pages)}. Things to fix: {len(findings)}."]
    if len(pages) == MAX_PAGES or len(of_links) == MAX_LINKS:
        lines += [f"The audit stops at {MAX_PAGES} pages and {MAX_LINKS} other link targets."]
    for rank, finding in enumerate(findings, 1):
        lines += [
            "",
            f"## {rank}. {finding.advice}: {len(finding.pages)} of {len(pages)} pages",
            "",
        ]
        lines += [f"- {page}" for page in finding.pages[:5]]
        if more := finding.pages[5:]:
            lines += [f"- and {len(more)} more"]
    return "\n".join(lines)


@step
def combine(audits: list[str | ItemError]) -> str:
    """A site that is down is a finding. If all are, the fault is more likely here."""
    texts = [x if isinstance(x, str) else f"Not audited: {x.message}" for x in audits]
    if not any(isinstance(x, str) for x in audits):
        raise ValueError(" ".join(texts))
    sites = zip(current_run().result(list_sites), texts, strict=True)
    return "\n\n".join(f"# {site}\n\n{text}" for site, text in sites)


site_audit = flow(
    "site-audit",
    chain(
        list_pages.s(),
        each(check_page.s(), limit=8),
        group(page_findings.s(), list_links.s() | each(check_link.s(), limit=8)),
        recommend.s(),
    ),
)
seo_audit = flow("seo-audit", list_sites.s() | each(site_audit.s(), errors="keep") | combine.s())


def read_sitemap(home: str) -> set[str]:
    sitemaps, pages = on_site(home, ["/sitemap.xml"]), set[str]()
    for sitemap in sitemaps:  # an index adds to the list
        with suppress(ElementTree.ParseError):
            root = ElementTree.fromstring(fetch(sitemap).text)
            pages.update(on_site(home, (x.text or "" for x in root.iterfind("{*}url/{*}loc"))))
            more = on_site(home, (x.text or "" for x in root.iterfind("{*}sitemap/{*}loc")))
            sitemaps += [url for url in more if url not in sitemaps][: MAX_SITEMAPS - len(sitemaps)]
    return pages


def crawl(home: str) -> set[str]:
    queue, seen, pages = [home], {home}, set[str]()
    for url in queue:
        # An attempt that follows a crash or a retry requests only what is still unread.
        page, links = current_run().checkpoint(url, partial(visit, url))
        if page:
            pages.add(page)
        if len(pages) == MAX_PAGES:
            break
        queue += [link for link in links if link not in seen][: MAX_LINKS - len(queue)]
        seen.update(links)
    return pages


def visit(url: str) -> tuple[str | None, list[str]]:
    response = fetch(url)
    return response.url if response.is_html else None, Document(response).links
