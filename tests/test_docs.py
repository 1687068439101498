"""The manual's examples are real code and real jobs."""

import re
import tomllib
from pathlib import Path

import pytest

import duly
from duly.cli import main
from duly.config.settings import Settings
from duly.jobs.policy import JobPolicy
from ops import reference

ROOT = Path(__file__).parents[1]


def source():
    return "".join(x.read_text() for x in (ROOT / "src").rglob("*.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/architecture.md",
        "docs/flows.md",
        "docs/functions.md",
        "docs/inside-steps.md",
        "docs/models.md",
        "docs/testing.md",
        "docs/secrets.md",
        "docs/patterns.md",
    ],
)
def test_python_examples_load_and_their_tests_pass(page, duly_kit):
    for number, block in enumerate(blocks(page, "python")):
        defined = {"__name__": f"example{number}"}
        exec("def load():\n" + re.sub(r"(?m)^", "    ", block) + "\n    return locals()", defined)
        names = defined["load"]()
        for test in (value for name, value in names.items() if name.startswith("test_")):
            test(duly_kit)
        if "first_video" in names:
            assert names["ratings"].delay("a").get() == [7, 8]
            assert names["first_video"].delay("a").get() == "a: Mars"
        if "measure" in names:
            assert names["measure"].delay(text="a bb").get() == 2


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tutorial.md",
        "docs/history.md",
        "docs/jobs.md",
        "docs/monitoring.md",
        "docs/events.md",
        "docs/reports.md",
        "docs/models.md",
        "docs/spending.md",
        "docs/delivery.md",
        "docs/chat.md",
        "docs/patterns.md",
        "docs/simulate.md",
    ],
)
def test_toml_examples_are_valid(page):
    found = blocks(page, "toml")
    assert found
    for block in found:
        tables = tomllib.loads(block.replace("${DEAD_MAN_URL}", "http://127.0.0.1/"))
        if block.startswith("# policies/"):
            Settings.parse(tables)
        else:
            assert all(JobPolicy.parse(table) for table in tables.values())


def test_links_lead_to_pages_and_headings_that_exist():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text(errors="replace")  # or an image
            headings = [h.lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in headings, (page.name, file, anchor)


def test_the_page_on_plug_ins_has_every_extension_point_and_the_real_example():
    pattern = r'ExtensionPoint\[[^\n]*\]\(\s*"(\w+)", "(\w+)"'
    found = {".".join(x) for x in re.findall(pattern, source())}
    assert set(re.findall(r"`(\w+\.[A-Z_]+)`", (ROOT / "docs/plugins.md").read_text())) == found
    example = ROOT / "docs/example_plugin/duly_owners/settings.py"
    assert blocks("docs/plugins.md", "python") == [example.read_text()]


def test_the_reference_is_what_the_code_says():
    is_current = reference.PAGE.read_text() == reference.Page(full=False).text()
    assert is_current, "docs/reference.md is stale. Run `make docs`, and commit it."


def test_the_reference_explains_every_command_key_name_and_variable():
    explained = set(re.findall(r"(?m)^- `([\w-]+)[^\n]*?: \S", reference.PAGE.read_text()))
    variables = re.findall(r'(?:environ\.get\(|Limit\(| = )"(DULY_\w+)', source())
    keys = {*JobPolicy.with_plugins().model_fields, *Settings.with_plugins().model_fields}
    assert {*main.list_commands(None), *keys, *duly.__all__, *variables} - explained == set()
