"""Celery projects that are not duly workspaces."""

import json
import shutil
import textwrap

from support import PRELUDE


def clear(site):
    """Leave a site with no workspace and no DULY_REDIS_URL. Its server is $BROKER."""
    for path in site.root.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    site.env["BROKER"] = site.env.pop("DULY_REDIS_URL")
    return site


def write(site, text):
    """Make `text` the module that `-A proj` finds."""
    site.write("proj/__init__.py", f"{PRELUDE}from celery import Celery\n{textwrap.dedent(text)}")


def ask(site, code, module="proj"):
    """Run code in a new process that has imported a module. Return its `answer`."""
    script = (
        f"from {module} import *\n{textwrap.dedent(code)}\nimport json\nprint(json.dumps(answer))"
    )
    return json.loads(site.python("-c", script).stdout)
