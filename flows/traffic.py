"""A source: this week's and last week's traffic, from the Google Analytics Data API."""

import os
from datetime import timedelta

from duly import slot_time, step
from flows.http import PASSING, request

API = "https://analyticsdata.googleapis.com/v1beta"
METRICS = ("activeUsers", "sessions", "screenPageViews", "engagementRate")
Weeks = dict[str, dict[str, float]]


@step(needs=["GA4_PROPERTIES", "oauth.google"], autoretry_for=PASSING, retry_backoff=10)
def by_property() -> dict[str, Weeks]:
    return {name: two_weeks(name) for name in os.environ["GA4_PROPERTIES"].split()}


def two_weeks(property_id: str) -> Weeks:
    today, ago = slot_time().date(), {"this_week": 7, "last_week": 14}
    ranges = [
        {
            "name": name,
            "startDate": f"{today - timedelta(n)}",
            "endDate": f"{today - timedelta(n - 6)}",
        }
        for name, n in ago.items()
    ]
    query = {"dateRanges": ranges, "metrics": [{"name": name} for name in METRICS]}
    url = f"{API}/properties/{property_id}:runReport"
    weeks = {name: dict.fromkeys(METRICS, 0.0) for name in ago}  # a week with no visit has no row
    for row in request("POST", url, login="google", json=query).json().get("rows", []):
        values = (float(metric["value"]) for metric in row["metricValues"])
        weeks[row["dimensionValues"][0]["value"]] = dict(zip(METRICS, values, strict=True))
    return weeks
