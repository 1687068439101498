"""Prints the CI server's failed builds of the last days, one a line, in the shape of its events.

The server answers GET $CI_URL/builds?status=failed&since=ISO&page=N with a JSON array, which is
empty past the last page. Change `failed_builds` to fit yours.
"""

import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from urllib.parse import urlencode
from urllib.request import Request, urlopen

WINDOW = timedelta(days=3)  # longer than the gap between two reconciliations


def failed_builds() -> Iterator[object]:
    since = (datetime.now(UTC) - WINDOW).isoformat()
    for page in count(1):
        query = urlencode({"status": "failed", "since": since, "page": page})
        request = Request(f"{os.environ['CI_URL'].rstrip('/')}/builds?{query}")
        request.add_unredirected_header("Authorization", f"Bearer {os.environ['CI_TOKEN']}")
        with urlopen(request, timeout=30) as reply:
            if not (builds := json.load(reply)):
                return
        yield from builds


if __name__ == "__main__":
    for build in failed_builds():
        print(json.dumps({"event": "build.completed", "build": build}))
