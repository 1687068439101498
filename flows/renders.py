"""Upload finished renders to YouTube, as private videos: publishing stays a person's decision.

An uploaded file moves to `uploaded/`. If YouTube refuses one, `touch` it: it then goes last, and
starts again.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from duly import Skip, current_run, flow, slot_time, step
from flows import youtube
from flows.http import PASSING, Busy, Gone, request

if TYPE_CHECKING:
    from httpx2 import Response

MOST_SESSIONS = 10
SETTLED = 120  # seconds without a change, after which a render is taken to be whole


@step(needs="RENDERS_DIR")
def finished() -> Path:
    """The oldest. With one a run, no upload goes unannounced because another has failed."""
    until = slot_time().timestamp() - SETTLED
    renders = Path(os.environ["RENDERS_DIR"]).glob("[!.]*.mp4")
    if not (whole := [x for x in renders if x.stat().st_size and x.stat().st_mtime < until]):
        raise Skip("no render has finished")
    return min(whole, key=os.path.getmtime)


@step(needs="oauth.youtube", time_limit="1h", autoretry_for=PASSING, retry_backoff=10)
def upload(render: Path) -> str:
    """Every attempt, of any run, goes on with one resumable session, so there is one video."""
    run = current_run()
    size, changed = run.checkpoint("file", lambda: (render.stat().st_size, render.stat().st_mtime))
    session, reply = resume(f"upload:{render}:{changed}", render, size)
    if reply.status_code == 308:
        sent = int(reply.headers.get("Range", "-").partition("-")[2] or -1) + 1
        rest = {
            "Content-Range": f"bytes {sent}-{size - 1}/{size}",
            "Content-Length": f"{size - sent}",
        }
        with render.open("rb") as file:
            file.seek(sent)
            headers = rest | {"Content-Type": "video/mp4"}
            reply = request("PUT", session, login="youtube", headers=headers, content=file)
    if reply.status_code == 308:
        raise Busy(f"YouTube has only a part of {render.name}.")
    video = reply.json()["id"]
    if render.exists():
        (render.parent / "uploaded").mkdir(exist_ok=True)
        render.rename(render.parent / "uploaded" / f"{render.stem}-{video}.mp4")
    return f"Private until you publish it. {render.stem}: https://studio.youtube.com/video/{video}/edit"


def resume(key: str, render: Path, size: int) -> "tuple[str, Response]":
    """Return the upload's session, and how far it has got. One that has expired is replaced."""
    how_far = {"Content-Range": f"bytes */{size}"}
    for _ in range(MOST_SESSIONS):
        if not (session := current_run().once(key, lambda: begin(render, size), idempotent=True)):
            raise Skip("a trial uploads nothing")
        try:
            return session, request("PUT", session, login="youtube", headers=how_far)
        except Gone:
            key += ", again"
    raise Gone(f"YouTube has dropped {MOST_SESSIONS} uploads of {render.name}. Upload it yourself.")


def begin(render: Path, size: int) -> str:
    title = render.stem.replace("<", "").replace(">", "")[:100]  # YouTube's rules for one
    return request(
        "POST",
        f"{youtube.DATA_API}/upload/youtube/v3/videos",
        login="youtube",
        params={"uploadType": "resumable", "part": "snippet,status"},
        headers={"X-Upload-Content-Length": f"{size}", "X-Upload-Content-Type": "video/mp4"},
        json={"snippet": {"title": title}, "status": {"privacyStatus": "private"}},
    ).headers["Location"]


renders = flow("video-render-check", finished.s() | upload.s())
