"""Follows the tutorial as it is written, with a model on loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import free_port, until
from support.provider import Provider, Reply, policies

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


@pytest.mark.long
def test_the_tutorial_does_what_it_says(private_site):
    site, port, printed = private_site, free_port(), ""
    start, *blocks = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.S)
    assert start[1].split("\n")[:3] == ["duly init jobs", "cd jobs", "duly up"]
    env = site.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{site.env['PATH']}"}
    with Provider() as provider:
        provider.answer = lambda request: Reply("Call the plumber.")
        site.write("policies/models.toml", policies(provider))
        site.up("--port", port)
        for language, text in blocks:
            if language != "sh":
                site.write(text.split()[1], text)
                continue
            if "curl" in text:
                until(lambda: site.json("hooks")[0]["state"] == "on")
                text = text.replace("curl", "curl --retry 20 --retry-delay 1 --noproxy '*'")
            text = text.replace("8040", str(port)).replace("# fails", "&& exit 1 || true")
            text = text.replace(" ID", " $(duly inbox --json | grep -oEm1 '[0-9a-f]{10}')")
            done = subprocess.run(
                ["sh", "-ec", text], cwd=site.root, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, (text, done.stdout, done.stderr)
            printed += done.stdout
    assert "3 words, of a goal of 500" in printed
    assert [step["attempts"] for step in site.json("show", "words")["steps"]] == [1, 1, 2]
    assert until(lambda: [*site.root.glob("outbox.txt")] and (site.root / "outbox.txt").read_text())
    assert (site.root / "outbox.txt").read_text().strip() == "Call the plumber."
    assert (site.root / "notes/inbox.txt").read_text().count("buy milk") == 1
