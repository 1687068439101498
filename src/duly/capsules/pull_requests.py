"""A pull request on GitHub, from the branch of the run's capsule."""

from typing import Any

import requests

from duly.capsules import capsule as capsules
from duly.capsules.git import GitFailed, remove_stale_locks
from duly.delivery import markdown, outcomes
from duly.delivery.extensions import Channel, Message, NotSent, Sender, without_mentions
from duly.errors import DefinitionError
from duly.jobs.silence import is_silent
from duly.secrets import storable

_MAX_BODY, _MAX_DISARMED = 60_000, 65_000  # GitHub takes 65,536 characters


class PullRequestSender(Sender):
    def __init__(self, name: str, channel: Channel, message: Message) -> None:
        super().__init__(name, channel, message)
        capsule = capsules.current()
        if not capsule or not capsule.remote:
            raise DefinitionError(
                f"Channel {name!r} opens a pull request, so the job needs a `capsule` whose "
                "`repo` has a remote."
            )
        self._capsule, self._remote, self._branch = capsule, capsule.remote, capsule.branch or ""
        self._title = without_mentions(message.heading or "")[:250] or message.name

    @property
    def version(self) -> str:
        return self._capsule.git("rev-parse", "HEAD")

    def parts(self) -> list[str]:
        """The changes are the message. Work that printed nothing may still have made some."""
        said = "" if self.message.value is None else self.message.text.strip()
        silent = said and is_silent(said, from_model=self.message.from_model)
        if silent or not self._capsule.commit(self._title):
            return []
        # Cut first, since a cut may take a fence away. Each mention then grows by a character.
        body = markdown.without_mentions(storable(said, _MAX_BODY), code_is_safe=True)
        return [f"{body[:_MAX_DISARMED]}\n\nRun `{self.message.run}`".strip()]

    def describe(self) -> str:
        changes = self._capsule.git("diff", "--shortstat", f"{self._capsule.start}", "HEAD")
        return f"{self.name}: {changes}, on {self._branch} in {self._capsule.path}"

    def send(self, parts: list[str], index: int, key: str) -> str:
        self._push()
        if found := self._find():
            return found
        request = {"title": self._title, "body": parts[index]}
        response = self._call(
            "POST", json=request | {"head": self._branch, "base": self._capsule.base}
        )
        if response.status_code == 422 and (found := self._find()):
            return found  # an earlier try, whose answer was lost, has only now gone through
        return str(_checked(response)["html_url"])

    def _push(self) -> None:
        # Forced, as a rebuilt capsule has other commits; with a lease, to keep anyone else's.
        ref = f"refs/heads/{self._branch}"
        remove_stale_locks(self._capsule.path, f"refs/remotes/{self._remote}/{self._branch}")
        try:
            self._capsule.git("push", "--quiet", "--force-with-lease", self._remote, f"{ref}:{ref}")
        except GitFailed as error:
            raise NotSent(str(error), final="[rejected]" in str(error)) from None

    def _find(self) -> str | None:
        """Return the URL of the branch's pull request, even if that is closed or merged."""
        owner = self._repository.partition("/")[0]
        query = {"head": f"{owner}:{self._branch}", "state": "all"}
        found = _checked(self._call("GET", params=query))
        return next((x["html_url"] for x in found if x["head"]["ref"] == self._branch), None)

    @property
    def _repository(self) -> str:
        return self.option("pull_request")

    def _call(self, method: str, **options: object) -> requests.Response:
        headers = {
            "Accept": "application/vnd.github+json",
            "X-GitHub-Api-Version": "2022-11-28",
            "User-Agent": "duly",
        }
        url = f"{self.option('api').rstrip('/')}/repos/{self._repository}/pulls"
        bearer = {"Authorization": f"Bearer {self.option('token')}"}

        # Given as `auth`, because ~/.netrc would replace a plain header.
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers.update(bearer)
            return request

        return outcomes.request(method, url, headers=headers, auth=sign, **options)


def _checked(response: requests.Response) -> Any:
    if (failure := outcomes.of_response(response)) is None:
        return response.json()
    if response.is_redirect:
        raise NotSent("the repository has moved. Give `pull_request` its new name", final=True)
    said = " ".join(response.text.split())[:300]
    if not isinstance(failure, NotSent):
        raise failure
    # GitHub asks for a minute's pause when a secondary rate limit names no time. Its limit on
    # creating things may also come as a 422, with other words.
    limited = "rate limit" in said.lower() or "submitted too quickly" in said
    after = failure.retry_after or 60 * limited
    why = f"GitHub answered {response.status_code}: {said}"
    raise NotSent(why, final=failure.final and not limited, retry_after=after)
