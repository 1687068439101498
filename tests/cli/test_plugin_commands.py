"""How plug-ins' commands join `duly`, and what is loaded to find a command or the ledger."""

import re

import click
import pytest
from click.testing import CliRunner

from duly import cli
from duly.errors import PluginError
from duly.operations.deployment import Deployment


def says(name, **options):
    return click.Command(name, callback=lambda: click.echo("from the plug-in"), **options)


def listed():
    """Return the names under each title of `duly --help`."""
    text = CliRunner().invoke(cli.main, ["--help"]).output
    sections = re.findall(r"(?m)^(\S+):\n((?:  .*\n)+)", text)
    return {title: re.findall(r"(?m)^  (\w+)", rows) for title, rows in sections}


@pytest.fixture
def add(monkeypatch):
    def add(*more):
        found = [*cli.COMMANDS._with_packages, *(("extra", command) for command in more)]
        monkeypatch.setitem(vars(cli.COMMANDS), "_with_packages", found)
        monkeypatch.setitem(vars(cli.COMMANDS), "items", [command for _, command in found])

    return add


def test_help_has_its_sections_in_order():
    sections = listed()
    assert " ".join(sections) == "Options Start Jobs Moving Runs Events People Upkeep"
    assert " ".join(sections["Runs"]) == "run runs show logs cancel retry emit drain report"


def test_a_plain_command_runs_and_a_section_can_be_joined(add):
    add(says("hello"), says("secret", hidden=True), cli.HelpSection("Runs", [says("replicate")]))
    assert (listed()["Plug-ins"], listed()["Runs"][-1]) == (["hello"], "replicate")
    assert CliRunner().invoke(cli.main, ["hello"]).output == "from the plug-in\n"
    assert "Did you mean 'hello'?" in CliRunner().invoke(cli.main, ["helo"]).output


def test_a_plug_in_does_not_replace_one_of_dulys_commands(add):
    add(says("list"))
    refusal = CliRunner().invoke(cli.main, ["list"]).output
    assert "'extra' adds the command 'list', which exists already" in refusal


def test_a_broken_plug_in_gets_one_line_and_leaves_the_cores_commands(monkeypatch):
    def load(module):
        raise PluginError("It did not load.")

    for cached in ("items", "_with_packages"):
        monkeypatch.delitem(vars(cli.COMMANDS), cached, raising=False)
    monkeypatch.setattr("duly.plugins.load", load)
    assert CliRunner().invoke(cli.main, ["--help"]).output == "Error: It did not load.\n"
    assert CliRunner().invoke(cli.main, ["runs", "--help"]).exit_code == 0


def test_help_imports_neither_celery_nor_pydantic_nor_redis(private_site):
    private_site.env["PYTHONPROFILEIMPORTTIME"] = "1"
    lines = private_site.duly("--help").stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert not imported & {"celery", "pydantic", "redis", "starlette"}


STANDARD = "from duly import App\napp = App(__file__)\n"


@pytest.mark.parametrize(
    ("source", "is_run"),
    [
        (f'"""Not one to adopt."""\n{STANDARD}', False),
        (f"{STANDARD}app.conf.update(timezone='UTC')", False),
        ("from shop.celery import app  # the shop's App", True),
        (f"{STANDARD}from shop.celery import app", True),
        ("from duly import App\napp = App('/srv/other')", True),
        ("from duly import App\napp = App(", True),
    ],
)
def test_the_app_is_run_to_find_the_ledger_unless_it_is_the_standard_one(
    tmp_path, monkeypatch, kit, source, is_run
):
    (tmp_path / "workers").mkdir()
    (tmp_path / "workers/__init__.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("duly.celery.app.load", lambda spec: kit.engine)
    assert (Deployment().ledger is kit.ledger) == is_run
