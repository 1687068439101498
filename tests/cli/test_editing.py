"""What helps a person type: shell completion, and the schemas that editors read."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from duly.local.schemas import schema

ROOT = Path(__file__).parents[2]


def faults(folder, text):
    tables = json.loads(json.dumps(tomllib.loads(text), default=str))
    return [fault.message for fault in Draft7Validator(schema(folder)).iter_errors(tables)]


@pytest.mark.parametrize("folder", ["beat", "policies"])
def test_the_schemas_take_this_workspace_and_every_example_of_the_manual(folder):
    texts = [path.read_text() for path in (ROOT / folder).glob("*.toml")]
    for page in ROOT.glob("docs/*.md"):
        texts += re.findall(rf"```toml\n(# {folder}/.*?)```", page.read_text(), re.S)
    assert len(texts) > 3
    assert [(text, found) for text in texts if (found := faults(folder, text))] == []


@pytest.mark.parametrize(
    ("folder", "text"),
    [
        ("beat", '[a]\ncomand = "true"'),
        ("beat", '[a]\noverlap = "never"'),
        ("beat", "[a]\nbudget = { dya = 1 }"),
        ("policies", '[tiers.data]\nmodle = "x"'),
    ],
)
def test_the_schemas_point_out_a_typo(folder, text):
    assert faults(folder, text)


def test_init_points_editors_to_schemas_that_exist(private_site):
    rules = tomllib.loads((private_site.root / ".taplo.toml").read_text())["rule"]
    found = [json.loads((private_site.root / x["schema"]["path"]).read_text()) for x in rules]
    assert found == [schema("beat"), schema("policies")]


def test_bash_completes_commands_and_the_names_of_jobs_and_flows(private_site):
    site = private_site
    site.write("beat/jobs.toml", '[backup]\ncommand = "true"\n[backup.env]\nA = "b"\n')
    site.flows('main = flow("bake", step(print).s())')
    script = 'eval "$(duly completion bash)"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))\n'
    script += '_duly_completion duly; echo "${COMPREPLY[@]}"'
    path = f"{Path(sys.executable).parent}{os.pathsep}{site.env['PATH']}"

    def complete(*words):
        command = ["bash", "-c", script, "-", "duly", *words]
        return subprocess.check_output(command, cwd=site.root, env=site.env | {"PATH": path})

    assert complete("doc") == b"doctor\n"
    assert complete("run", "ba") == complete("why", "ba") == b"backup bake\n"
