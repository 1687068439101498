"""A stranger's package can extend duly, and duly's own features can be taken out."""

import shutil
from pathlib import Path

import pytest
import requests

import duly

EXAMPLE = Path(__file__).parents[2] / "docs/example_plugin"
EXTENSION = """
from duly.jobs.extensions import JobExtension
class Mine(JobExtension):
    def plan(self, job, plan):
        plan.after_work.append("a step")
"""
IMPORT_ALL = """
import duly, importlib, pkgutil
names = [x.name for x in pkgutil.walk_packages(duly.__path__, "duly.")]
for name in set(names) - {"duly.__main__"}:
    importlib.import_module(name)
print(duly.__file__, *names)
"""


def test_the_example_adds_a_channel_a_job_key_a_command_and_a_panel(site, tmp_path):
    files = [*EXAMPLE.glob("*.toml"), *EXAMPLE.glob("*/*.py")]
    assert 50 < sum(len(file.read_text().splitlines()) for file in files) < 100
    site.write("policies/me.toml", '[channels.book]\nlogbook = "book.txt"')
    site.write("beat/jobs.toml", '[hi]\ncommand = "echo hello"\nowner = "<Ada>"\ndeliver = "book"')
    assert "logbook" in site.duly("list", status=2).stderr

    only_this = ("--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "lib")
    site.python("-m", "pip", "install", *only_this, EXAMPLE)
    site.env["PYTHONPATH"] = str(tmp_path / "lib")
    site.up("--port", "0")
    site.duly("run", "hi", "--follow")
    assert (site.root / "book.txt").read_text() == "hi: hello\n"
    assert site.duly("owners").stdout == "hi: <Ada>\n"
    assert "List each job with its owner." in site.duly("--help").stdout
    with requests.Session() as browser:
        home = browser.get(site.json("dashboard")["url"], timeout=30).url
        page = browser.get(f"{home}jobs/hi", timeout=30).text
    assert "Owner" in page and "&lt;Ada&gt;" in page and "<Ada>" not in page


def without(site, folder, *features):
    package = shutil.copytree(Path(duly.__file__).parent, folder / "lib/duly")
    for feature in features:
        shutil.rmtree(package / feature)
    site.env["PYTHONPATH"] = str(package.parent)
    file, *modules = site.python("-c", IMPORT_ALL).stdout.split()
    assert file == str(package / "__init__.py") and len(modules) > 200
    assert not {f"duly.{feature}" for feature in features} & set(modules)


@pytest.mark.parametrize(
    ("feature", "key"), [("ai", "model"), ("hooks", "on"), ("capsules", "capsule")]
)
def test_with_a_feature_deleted_the_rest_imports_and_its_keys_are_refused(
    private_site, tmp_path, feature, key
):
    without(private_site, tmp_path, feature)
    private_site.write(
        "beat/jobs.toml", f'a.command = "true"\nb = {{ command = "true", {key} = "x" }}'
    )
    listed = private_site.duly("list", status=2)
    assert f"job 'b': unknown option {key!r}" in listed.stderr and "job 'a'" not in listed.stderr


def test_the_demo_runs_with_all_three_deleted(private_site, tmp_path):
    without(private_site, tmp_path, "ai", "hooks", "capsules")
    assert "own journal" in private_site.duly("demo").stdout


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({}, "The plug-in 'extra' is not a package that can be imported"),
        ({"__init__.py": "", "settings.py": "import nowhere"}, "did not load its settings.py"),
        ({"__init__.py": "", "lua/mine.lua": "-- include: x"}, "no package has lua/include/x.lua"),
        ({"__init__.py": "", "lua/submit.lua": ""}, "submit.lua has the name of another script"),
        (
            {"__init__.py": "", "job.py": EXTENSION + "JOB_EXTENSIONS = [Mine]"},
            "Make that a list of instances of duly.jobs.extensions.JobExtension",
        ),
        (
            {"__init__.py": "", "job.py": EXTENSION + "JOB_EXTENSIONS = [Mine()]"},
            "job 'a': The plug-in 'extra' failed: TypeError: 'a step' is not a node",
        ),
        ({"__init__.py": "", "settings.py": "JOB_OPTIONS = dict"}, "a list of subclasses of"),
        (
            {"__init__.py": "", "commands.py": "import click\nCOMMANDS = [click.Command('up')]"},
            "'extra' adds the command 'up', which exists already",
        ),
        ({"__init__.py": "", "lua/mine.lua": "\nreturn +"}, "'extra' failed at lua/mine.lua:2"),
        (
            {"__init__.py": "", "lua/lib/a.lua": "\n\non('ended', type)"},
            "'extra' failed at lua/lib/a.lua:3: there is no callback named ended",
        ),
    ],
)
def test_a_broken_plug_in_is_named_and_never_passed_over(private_site, files, said):
    install(private_site, files)
    assert said in private_site.duly("run", "a", status=2).stderr


def test_a_callback_that_raises_is_reported_and_the_run_ends(private_site):
    raises = "on('run_ended', function() error('oops') end) on('alert', function() error('no') end)"
    install(private_site, {"__init__.py": "", "lua/lib/a.lua": raises})
    private_site.duly("run", "a", "--follow")
    inbox = private_site.duly("inbox").stdout
    assert "its run_ended callback failed" in inbox and "its alert callback failed" in inbox


def test_a_check_or_a_panel_that_raises_spoils_only_itself(private_site):
    check = "from duly.operations.checks import Check\nCHECKS = [Check('x', lambda _: 1 / 0)]"
    panel = "from duly.web.dashboard import Panel\nPANELS = [Panel('home', 'X', lambda _: 1 / 0)]"
    install(private_site, {"__init__.py": "", "checks.py": check, "pages.py": panel})
    private_site.up("--port", "0")
    assert "'extra' failed: ZeroDivisionError" in private_site.duly("doctor", status=1).stdout
    with requests.Session() as browser:
        home = browser.get(private_site.json("dashboard")["url"], timeout=30)
    assert home.ok and "failed: ZeroDivisionError" in home.text


def install(site, files):
    site.write("lib/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
    site.write("lib/extra-1.dist-info/entry_points.txt", "[duly.plugins]\nextra = extra\n")
    for name, text in files.items():
        site.write(f"lib/extra/{name}", text)
    site.write("beat/jobs.toml", 'a.command = "true"')
    site.env["PYTHONPATH"] = str(site.root / "lib")
