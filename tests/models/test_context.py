"""What a model is given beside its prompt: its slot, the job's last outputs, and skills."""

import json

import pytest

from duly.ai import skills
from duly.jobs import trials
from support.provider import Reply, calls

SKILL = "---\nname: {0}\ndescription: All about {0}.\n---\n\nRun {{baseDir}}/go.sh for {0}.\n"


def test_a_model_is_told_its_slot_in_the_jobs_zone(home, provider):
    home.job('tz = "Pacific/Auckland"')
    home.fire()
    told = "Go.\n\n(This run is for Thursday 2027-02-04 01:00, in the time zone Pacific/Auckland, UTC+1300.)"
    assert provider.requests[0].messages[0]["content"] == told


def test_a_prompt_gets_the_last_outputs_that_succeeded_and_said_something(home, provider):
    home.job('remember = 2\nverify = "! grep -q wrong"')
    texts = ["first", "second", "NO_REPLY", "wrong", "third " + '"é' * 40_000, "last"]
    provider.script = [Reply(text) for text in texts]
    assert [home.run().state for _ in texts] == ["succeeded"] * 3 + ["failed"] + ["succeeded"] * 2
    assert provider.requests[0].prompt == "Go."
    assert (
        "[2027-02-03 12:00]\nfirst\n\n[2027-02-03 12:00]\nsecond\n</" in provider.requests[4].prompt
    )
    last = provider.requests[5].prompt
    assert "first" not in last.partition("<data")[2] and "wrong" not in last
    assert "second" in last and "third" in last and "[the rest is left out]" in last


def test_a_trial_is_not_shown_the_answer_that_it_is_compared_with(home, provider):
    home.job("remember = 3")
    for text in ("Monday's.", "Tuesday's."):
        provider.script = [Reply(text)]
        home.run(), home.kit.advance("1d")
    trials.start(home.deployment, "job", "local/tiny", 1)
    home.kit.advance(0)
    assert provider.requests[2].messages == provider.requests[1].messages


def test_a_model_sees_descriptions_and_loads_only_what_it_asks_for(home, provider):
    for folder in ("skills/garden/soil", "skills/unnamed", "more/rain", "more/.old/rain"):
        home.write(f"{folder}/SKILL.md", SKILL.format(folder.rpartition("/")[2]))
    home.write("more/broken/SKILL.md", "---\nname: [\n---\n")
    home.write("skills/garden/soil/references/ph.md", "Seven.")
    home.write("skills/garden/soil/.env", "KEY=1")
    home.job('skills = ["soil", "more"]')
    paths = ["", "references/ph.md", "../../unnamed/SKILL.md", ".env"]
    provider.script = [calls("skill", name="soil", path=path) for path in paths]
    provider.script.append(calls("skill", name="unnamed"))
    assert home.run().state == "succeeded"
    first = provider.requests[0]
    assert first.prompt.endswith("`skill`:\n- soil: All about soil.\n- rain: All about rain.")
    assert first.tools == ["skill"] and "go.sh" not in json.dumps(first.body)
    loaded, reference, *refused = provider.requests[-1].results
    assert f"Run {home.root}/skills/garden/soil/go.sh" in loaded and "references/" in loaded
    assert reference == "Seven."
    assert [x.startswith("Error") for x in refused] == [True] * 3


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ('skills = "soyl"', "Did you mean 'soil'?"),
        ('skills = "beat"', "holds 0 skills"),
        ('skills = "broken"', "no closing line"),
        ('skills = "soil"\nrunner = "openclaw"', "cannot honour `skills`"),
    ],
)
def test_a_job_whose_skill_cannot_be_loaded_is_refused(home, options, problem):
    home.write("skills/soil/SKILL.md", SKILL.format("soil"))
    home.write("skills/broken/SKILL.md", "---\nname: broken\n")
    home.job(options)
    assert problem in home.problems[0]


@pytest.mark.parametrize(
    ("text", "name", "description"),
    [
        (
            "\ufeff---\r\nname: no\r\ndescription: Use when: C# is #1\r\n---",
            "no",
            "Use when: C# is #1",
        ),
        ("\n---\ndescription: One\n  two.\nmetadata: {a: [1]}\n---\n", "own", "One two."),
        ('---\nname: "2024"\ndescription: |\n  One\n\n  --- two.\n---\n', "2024", "One --- two."),
        ("# Soil\n\nDig.\n---\n", "own", "Soil"),
    ],
)
def test_skills_are_read_as_people_write_them(tmp_path, text, name, description):
    (tmp_path / "own").mkdir()
    (file := tmp_path / "own/SKILL.md").write_bytes(text.encode())
    assert skills.read(file) == skills.Skill(name, description, file)
