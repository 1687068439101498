"""A channel's week, from YouTube's APIs: fetch, then analyze each video, then recommend."""

from datetime import timedelta

from pydantic import BaseModel

from duly import Skip, ask, each, flow, slot_time, step
from flows.http import PASSING, request

DATA_API = "https://www.googleapis.com"
ANALYTICS_API = "https://youtubeanalytics.googleapis.com/v2"
METRICS = ("views", "estimatedMinutesWatched", "averageViewPercentage", "subscribersGained")
DELAY = timedelta(days=4)  # figures take up to three days, and a report leaves out what it lacks


class Video(BaseModel):
    title: str
    published: str
    figures: dict[str, float]


@step(needs="oauth.youtube", time_limit="3m", autoretry_for=PASSING, retry_backoff=10)
def fetch() -> list[Video]:
    """The ten most watched videos of the last seven days whose figures are in."""
    last = slot_time().date() - DELAY
    query = {"ids": "channel==MINE", "dimensions": "video", "metrics": ",".join(METRICS)}
    query |= {"startDate": f"{last - timedelta(6)}", "endDate": f"{last}"}
    query |= {"sort": "-views", "maxResults": "10"}
    report = request("GET", f"{ANALYTICS_API}/reports", login="youtube", params=query).json()
    rows = {video: dict(zip(METRICS, row, strict=True)) for video, *row in report.get("rows", [])}
    if not rows:
        raise Skip("no video was watched this week")
    query = {"part": "snippet", "id": ",".join(rows)}
    listed = request("GET", f"{DATA_API}/youtube/v3/videos", login="youtube", params=query).json()
    return [
        Video(
            title=x["snippet"]["title"],
            published=x["snippet"]["publishedAt"],
            figures=rows[x["id"]],
        )
        for x in listed["items"]
    ]


analyze = ask(prompt_file="flows/prompts/youtube-analyze.md", model="data")
recommend = ask(prompt_file="flows/prompts/youtube-recommend.md", model="judgment")
analytics = flow("youtube-analytics", fetch.s() | each(analyze, limit=5) | recommend)
