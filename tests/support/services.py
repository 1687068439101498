"""Google's APIs, GitHub's deployments, a CI server and plain files, on loopback."""

import re
from collections import Counter
from datetime import UTC, date, datetime
from urllib.parse import parse_qsl

from support.receivers import HANG_UP, Receiver, github_refusal

_TRAFFIC = {"activeUsers", "newUsers", "sessions", "screenPageViews", "engagementRate"}
_SORTS = {"views", "estimatedMinutesWatched", "subscribersGained", "subscribersLost"}
_FIGURES = _SORTS | {"averageViewDuration", "averageViewPercentage", "likes", "comments", "shares"}
# For each quota: the status, the reason and the message with which Google says that it is used up.
_QUOTAS = {
    "tokens": (429, "rateLimitExceeded", "Exhausted property tokens for a project per hour."),
    "units": (403, "quotaExceeded", "You have exceeded your quota."),
    "uploads": (400, "uploadLimitExceeded", "Too many videos have been uploaded."),
}


class Web(Receiver):
    """Serves `pages`, whose values are text or functions that return it."""

    def __init__(self):
        super().__init__()
        self.pages = {}

    def answer(self, request):
        if (page := self.pages.get(request.path)) is None:
            return 404
        kind = "text/html" if request.path.endswith("/") else "application/octet-stream"
        return 200, {"Content-Type": kind}, (page() if callable(page) else page).encode()


class Google(Receiver):
    """An access token lasts an hour by `clock`, and opens only the APIs of its own login."""

    def __init__(self, clock):
        super().__init__()
        self._server.RequestHandlerClass.do_PUT = self._server.RequestHandlerClass.do_POST
        self.clock, self.tokens, self.refreshes = clock, {}, Counter()
        self.logins = {"refresh-for-analytics": "analytics", "refresh-for-youtube": "youtube"}
        self.logins["refresh-for-mail"] = "mail"
        self.sessions, self.videos, self.cut_after = [], [], None
        self.used_up = "", 0  # one of _QUOTAS, and until when
        self.visits = {}  # property -> day -> sessions
        self.watched = {}  # video -> its title and figures

    def answer(self, request):
        if request.path == "/token":
            return self._refresh(dict(parse_qsl(request.body.decode())))
        login, expires = self.tokens.get(request.headers["Authorization"], (None, 0))
        if expires <= self.clock():
            return 401, {}, {"error": {"code": 401, "status": "UNAUTHENTICATED"}}
        if login != ("analytics" if ":runReport" in request.path else "youtube"):
            return 403, {}, {"error": {"code": 403, "status": "PERMISSION_DENIED"}}
        if self.clock() < self.used_up[1]:
            status, reason, message = _QUOTAS[self.used_up[0]]
            return status, {}, {"error": {"message": message, "errors": [{"reason": reason}]}}
        routes = {
            r"POST /v1beta/properties/(\d+):runReport": self._traffic,
            "GET /v2/reports": self._top_videos,
            "GET /youtube/v3/videos": self._snippets,
            "POST /upload/youtube/v3/videos": self._begin,
            "PUT /upload/youtube/v3/videos": self._take,
        }
        for pattern, route in routes.items():
            if found := re.fullmatch(pattern, f"{request.method} {request.path}"):
                return route(request, *found.groups())
        return 404

    def _refresh(self, form):
        if form.get("grant_type") != "refresh_token":
            return 400, {}, {"error": "unsupported_grant_type"}
        if (form.get("client_id"), form.get("client_secret")) != ("a-client", "its-own-secret"):
            return 401, {}, {"error": "invalid_client"}
        if not (login := self.logins.get(form.get("refresh_token"))):
            return 400, {}, {"error": "invalid_grant", "error_description": "Token has expired."}
        self.refreshes[login] += 1
        token = f"ya29.{login}-{self.refreshes[login]}"
        self.tokens[f"Bearer {token}"] = login, self.clock() + 3599
        return 200, {}, {"access_token": token, "expires_in": 3599, "token_type": "Bearer"}

    def _traffic(self, request, site):
        rows, spans = [], request.json["dateRanges"]
        reserved = any(x["name"].startswith(("date_range_", "RESERVED_")) for x in spans)
        backwards = any(x["startDate"] > x["endDate"] for x in spans)
        metrics = {x["name"] for x in request.json["metrics"]}
        if reserved or backwards or len(spans) > 4 or not metrics or metrics - _TRAFFIC:
            return 400, {}, {"error": {"code": 400, "status": "INVALID_ARGUMENT"}}
        for span in reversed(request.json["dateRanges"]):  # no order is promised
            days = self.visits[site].items()
            if total := sum(n for day, n in days if span["startDate"] <= day <= span["endDate"]):
                values = [{"value": str(total)} for _ in request.json["metrics"]]
                rows.append({"dimensionValues": [{"value": span["name"]}], "metricValues": values})
        return 200, {}, {"kind": "analyticsData#runReport"} | ({"rows": rows} if rows else {})

    def _top_videos(self, request):
        query, metrics = request.query, request.query["metrics"].split(",")
        required = {"ids", "startDate", "endDate", "sort", "maxResults"}
        if (
            query["dimensions"] != "video"
            or not required <= query.keys()
            or int(query["maxResults"]) > 200
            or not query["ids"].startswith("channel==")
            or query["sort"] not in {f"-{x}" for x in _SORTS & {*metrics}}
            or {*metrics} - _FIGURES
        ):
            return 400, {}, {"error": {"message": "The query is not supported."}}
        # Its figures come up to three days late, and a report stops where they do.
        self.days = [date.fromisoformat(query[x]) for x in ("startDate", "endDate")]
        self.days[1] = min(
            self.days[1], datetime.fromtimestamp(self.clock() - 3.5 * 86_400, UTC).date()
        )
        rows = [[video, *(x.get(name, 0) for name in metrics)] for video, x in self.watched.items()]
        headers = {"columnHeaders": [{"name": name} for name in ("video", *metrics)]}
        return 200, {}, headers | ({"rows": rows} if rows else {})

    def _snippets(self, request):
        def snippet(video):
            return {"title": self.watched[video]["title"], "publishedAt": "2027-01-20T10:00:00Z"}

        if "snippet" not in request.query.get("part", ""):
            return 400, {}, {"error": {"errors": [{"reason": "missingRequiredParameter"}]}}
        if len(ids := request.query["id"].split(",")) > 50:
            return 400, {}, {"error": {"errors": [{"reason": "invalidFilters"}]}}
        return 200, {}, {"items": [{"id": x, "snippet": snippet(x)} for x in reversed(ids)]}

    def _begin(self, request):
        assert request.query["uploadType"] == "resumable"
        if request.json.keys() - {*request.query["part"].split(",")}:
            return 400, {}, {"error": {"message": "`part` must name each part that is set."}}
        if not re.fullmatch(r"[^<>]{1,100}", request.json["snippet"]["title"]):
            return 400, {}, {"error": {"errors": [{"reason": "invalidTitle"}]}}
        size = int(request.headers["X-Upload-Content-Length"])
        self.sessions.append(request.json | {"size": size, "data": b"", "began": self.clock()})
        return 200, {"Location": f"{self.url}{request.path}?upload_id={len(self.sessions) - 1}"}

    def _take(self, request):
        session = self.sessions[int(request.query["upload_id"])]
        if self.clock() - session["began"] > 7 * 86_400:
            return 404
        if start := re.match(r"bytes (\d+)-", request.headers["Content-Range"]):
            if int(start[1]) != len(session["data"]):
                return 400
            cut, self.cut_after = self.cut_after, None
            session["data"] += request.body[:cut]
            self.videos += [session] * (len(session["data"]) == session["size"])
            if cut is not None:
                return HANG_UP
        if session in self.videos:
            return 201, {}, {"id": f"video{self.videos.index(session)}"}
        return 308, {"Range": f"bytes=0-{len(session['data']) - 1}"} if session["data"] else {}, b""


class Deployments(Receiver):
    """The deployments of acme/site, and their statuses, each newest first."""

    def __init__(self, token):
        super().__init__()
        self.token, self.deployments = token, []

    def deploy(self, at, *states):
        number = len(self.deployments) + 1
        statuses = [
            {
                "id": n,
                "state": state,
                "description": f"Build {state}",
                "log_url": f"https://logs.example/{number}",
            }
            for n, state in enumerate(states, 10 * number)
        ]
        about = {"id": number, "sha": f"{number}" * 40, "environment": "Production"}
        self.deployments.append((about | {"created_at": f"{at:%Y-%m-%dT%H:%M:%SZ}"}, statuses))

    def answer(self, request):
        if refusal := github_refusal(request, self.token):
            return refusal
        if request.path == "/repos/acme/site/deployments":
            return 200, {}, _page(request, [about for about, _ in reversed(self.deployments)])
        if found := re.fullmatch(r"/repos/acme/site/deployments/(\d+)/statuses", request.path):
            return 200, {}, _page(request, self.deployments[int(found[1]) - 1][1][::-1])
        return 404, {}, {"message": "Not Found"}


class Ci(Receiver):
    """Lists the builds that have `failed`."""

    def __init__(self):
        super().__init__()
        self.failed = []

    def answer(self, request):
        if request.headers["Authorization"] != "Bearer a-ci-token":
            return 401
        return 200, {}, _page(request, self.failed)


def _page(request, items):
    size, page = min(100, int(request.query.get("per_page", 30))), int(request.query.get("page", 1))
    return items[(page - 1) * size : page * size]
