"""Without its extras duly runs all but models and OAuth, and says how to get those."""

import sys
from importlib.metadata import distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

LEFT_OUT = "pydantic_ai genai_prices openai anthropic fastmcp authlib cryptography httpx2 jsonschema uvloop"


def needed_by(name, extras=()):
    for requirement in map(Requirement, distribution(name).requires or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield canonicalize_name(requirement.name)
            yield from needed_by(requirement.name, requirement.extras)


def test_a_plain_install_has_at_most_55_packages():
    assert 25 < len({"duly", *needed_by("duly")}) <= 55


def test_commands_run_and_a_prompt_job_gives_the_command_that_it_needs(private_site):
    site = private_site
    site.write(
        "hidden/sitecustomize.py", f"import sys\nsys.modules |= dict.fromkeys({LEFT_OUT.split()})"
    )
    site.env["PYTHONPATH"] = str(site.root / "hidden")
    site.write(
        "policies/all.toml",
        "channels.file.command = 'cat > sent'\nproviders.local.base_url = 'http://127.0.0.1:9'",
    )
    site.write(
        "beat/jobs.toml",
        """
        hello = { command = "echo hello", deliver = "file" }
        asks = { prompt = "Go.", model = "local/tiny", cron = "0 6 * * *" }
        """,
    )
    site.duly("run", "hello", "--follow")
    assert (site.root / "sent").read_text() == "hello\n"
    fix = f"{sys.executable} -m pip install 'duly[ai]'"
    if distribution("duly").read_text("INSTALLER").strip() == "uv":  # as in `make test-versions`
        fix = f"uv pip install --python {sys.executable} 'duly[ai]'"
    assert fix in site.json("run", "asks", "--follow", status=1)["error"]
    assert fix in site.duly("doctor", status=1).stdout and fix in site.duly("list").stdout
    site.duly("simulate", "--days", "1")
