"""The deployments that have failed lately, from GitHub's API. The job's `seen` tells each once."""

import os
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from duly import flow, slot_time, step
from flows.http import PASSING, request

LOOK_BACK = timedelta(days=2)  # far more than between runs, so that an outage loses nothing


@step(needs=["DEPLOY_REPOS", "GITHUB_TOKEN"], autoretry_for=PASSING, retry_backoff=10)
def failures() -> list[dict[str, Any]]:
    since, failed = slot_time() - LOOK_BACK, []
    for repo in os.environ["DEPLOY_REPOS"].split():
        for deployment in github(f"{repo}/deployments"):  # the newest come first
            if datetime.fromisoformat(deployment["created_at"]) < since:
                break
            statuses = github(f"{repo}/deployments/{deployment['id']}/statuses")
            last = max(statuses, key=lambda status: status["id"], default={})
            if last.get("state") in ("failure", "error"):
                where = f"{repo} at {deployment['sha'][:7]}, to {deployment['environment']}"
                text = f"- {where}: {last['description']} {last.get('log_url', '')}"
                failed.append({"id": deployment["id"], "text": text.rstrip()})
    return failed[::-1]


@step
def announce(found: dict[str, Any]) -> str:
    return "\n".join(["Deployments that failed:", *(each["text"] for each in found["failed"])])


def github(path: str) -> Iterator[dict[str, Any]]:
    """Go through one of a repository's lists, a page at a time."""
    url = f"{os.environ.get('GITHUB_API_URL') or 'https://api.github.com'}/repos/{path}"
    headers = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
    headers["Authorization"] = f"Bearer {os.environ['GITHUB_TOKEN']}"
    for page in count(1):
        items = request("GET", url, headers=headers, params={"per_page": 100, "page": page}).json()
        yield from items
        if len(items) < 100:
            return


deploys = flow("github-deploy-monitor", announce.s())
