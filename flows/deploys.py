"""Tell of each deployment that has failed, once. It reads GitHub's API, and needs no model."""

import os
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count
from typing import Any

from duly import Skip, current_run, flow, slot_time, step
from flows.http import PASSING, request

LOOK_BACK = timedelta(days=2)  # far more than between runs, so that an outage loses nothing


@step(needs=["DEPLOY_REPOS", "GITHUB_TOKEN"], autoretry_for=PASSING, retry_backoff=10)
def failures() -> str:
    state, since, failed = current_run().state, slot_time() - LOOK_BACK, {}
    for repo in os.environ["DEPLOY_REPOS"].split():
        for deployment in github(f"{repo}/deployments"):  # the newest come first
            if datetime.fromisoformat(deployment["created_at"]) < since:
                break
            statuses = github(f"{repo}/deployments/{deployment['id']}/statuses")
            last = max(statuses, key=lambda status: status["id"], default={})
            if last.get("state") in ("failure", "error"):
                where = f"{repo} at {deployment['sha'][:7]}, to {deployment['environment']}"
                failed[deployment["id"]] = (
                    f"- {where}: {last['description']} {last.get('log_url', '')}"
                )
    if not (new := sorted(failed.keys() - set(state.get("told", [])))):
        raise Skip("no deployment has failed since the last look")
    state["told"] = sorted(failed)
    return "\n".join(["Deployments that failed:", *(failed[each].rstrip() for each in new)])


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


deploys = flow("github-deploy-monitor", failures.s())
