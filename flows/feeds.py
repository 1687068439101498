"""Sources: what RSS and Atom feeds have published lately. Each setting lists URLs, with spaces between."""

import io
import os
from calendar import timegm
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from duly import slot_time, step
from flows.http import PASSING, as_text, request

MOST = 30  # from one feed


class Article(BaseModel):
    feed: str
    title: str
    link: str
    published: datetime
    text: str


@step(needs="REDDIT_FEEDS", autoretry_for=PASSING, retry_backoff=10)
def threads() -> list[Article]:
    return read("REDDIT_FEEDS", days=1)


@step(needs="REDDIT_FEEDS", autoretry_for=PASSING, retry_backoff=10)
def weeks_threads() -> list[Article]:
    return read("REDDIT_FEEDS", days=7)


@step(needs="COMPETITOR_FEEDS", autoretry_for=PASSING, retry_backoff=10)
def competitors() -> list[Article]:
    return read("COMPETITOR_FEEDS", days=7)


@step(needs="BLOG_FEEDS", autoretry_for=PASSING, retry_backoff=10)
def own_posts() -> list[Article]:
    return read("BLOG_FEEDS", days=7)


def read(setting: str, days: int) -> list[Article]:
    until, articles = slot_time(), []
    for url in os.environ[setting].split():
        recent = [x for x in parse(url) if until - timedelta(days) < x.published <= until]
        articles += recent[:MOST]
    return articles


def parse(url: str) -> list[Article]:
    import feedparser

    parsed = feedparser.parse(io.BytesIO(request("GET", url).content))
    if not parsed.get("version"):
        raise ValueError(f"{url} is not an RSS or Atom feed. Give the address of the site's feed.")
    return [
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
