"""Sources: what RSS and Atom feeds have published lately.

Each setting lists URLs, with spaces between. Entries with no date are left out, and the others are
cut to 1,000 characters. Reddit serves about one feed a minute, and refuses some data centres.
"""

import io
import os
from calendar import timegm
from datetime import UTC, datetime, timedelta
from functools import partial

from pydantic import BaseModel

from duly import current_run, slot_time, step
from flows.http import PASSING, as_text, request

MOST = 30  # from one feed
# Reddit serves about one feed a minute, so each of its feeds may take a try of its own.
source = partial(step, autoretry_for=PASSING, max_retries=10, retry_backoff=10)


class Article(BaseModel):
    feed: str
    title: str
    link: str
    published: datetime
    text: str


@source(needs="REDDIT_FEEDS")
def threads() -> list[Article]:
    return read("REDDIT_FEEDS", days=1)


@source(needs="REDDIT_FEEDS")
def weeks_threads() -> list[Article]:
    return read("REDDIT_FEEDS", days=7)


@source(needs="COMPETITOR_FEEDS")
def competitors() -> list[Article]:
    return read("COMPETITOR_FEEDS", days=7)


@source(needs="BLOG_FEEDS")
def own_posts() -> list[Article]:
    return read("BLOG_FEEDS", days=7)


def read(setting: str, days: int) -> list[Article]:
    articles = []
    for number, url in enumerate(os.environ[setting].split(), 1):
        name = f"Feed {number} of {setting}"  # its URL may hold a key
        fetch = partial(recent, name, url, days)
        articles += current_run().checkpoint(name, fetch, returns=list[Article])
    return articles


def recent(name: str, url: str, days: int) -> list[Article]:
    import feedparser

    parsed, until = feedparser.parse(io.BytesIO(request("GET", url).content)), slot_time()
    if not parsed.get("version"):
        raise ValueError(f"{name} is not an RSS or Atom feed. Give the address of the site's feed.")
    articles = [
        Article(
            feed=parsed.feed.get("title", ""),
            title=entry.get("title", ""),
            link=entry.get("link", ""),
            published=datetime.fromtimestamp(timegm(when), UTC),
            text=as_text(entry.get("summary", ""), 1000),
        )
        for entry in parsed.entries
        if (when := entry.get("published_parsed") or entry.get("updated_parsed"))
    ]
    return [x for x in articles if until - timedelta(days) < x.published <= until][:MOST]
