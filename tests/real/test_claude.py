import json
import os

import pytest
from models.conftest import Home
from pydantic import BaseModel

from support.provider import Failure, Reply, calls

CLAUDE = 'runner = "claude"\n'


class Topic(BaseModel):
    name: str
    parts: list["Topic"] = []


Topics = list[Topic]


@pytest.fixture(autouse=True)
def _on_loopback(user, provider):
    os.environ.update(ANTHROPIC_BASE_URL=provider.url, ANTHROPIC_API_KEY="made-up-anthropic-key")
    os.environ.update(CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", CLAUDE_CODE_MAX_RETRIES="0")
    yield
    assert provider.refusals == []


def settings(user, **given):
    (user / ".claude").mkdir()
    (user / ".claude/settings.json").write_text(json.dumps(given))


def test_its_answer_and_its_cost_come_back(home, provider):
    home.job(CLAUDE + 'thinking = "low"\nmax_turns = 2', "judgment")
    run = home.run(given="the data")
    assert (run.output, run.tokens, run.cost_usd) == ("Done.", 150, pytest.approx(0.0007))
    [request] = provider.requests
    assert (request.model, request.tools) == ("claude-sonnet-5-5", [])
    assert "the data" in str(request.messages) and "'effort': 'low'" in str(request.body)


@pytest.mark.parametrize("tools", ["[]", '["read"]', '"all"'])
def test_a_file_that_the_data_names_is_not_attached(home, provider, user, tools):
    settings(user, env={"CLAUDE_CODE_DISABLE_ATTACHMENTS": "0"})
    note = home.write("private.txt", "Not for the model.")
    home.job(CLAUDE + f"tools = {tools}", "sonnet")
    assert home.run(given=f'See @private.txt and @"{note}" too.').output == "Done."
    assert "@private.txt" in (sent := str(provider.requests)) and "Not for the model" not in sent


def test_nor_is_one_when_the_users_settings_have_a_fault(home, provider, user):
    settings(user, modelOverrides="none", permissions=[1], env={"PATH": "/nowhere"})
    home.write("private.txt", "Not for the model.")
    home.job(CLAUDE, "sonnet")
    assert home.run(given="See @private.txt too.").output == "Done."
    assert "Not for the model" not in str(provider.requests)


def test_with_all_tools_it_has_its_skills(home, provider):
    home.write(
        ".claude/skills/tea/SKILL.md", "---\nname: tea\ndescription: Brews oolong\n---\nBoil"
    )
    home.job(CLAUDE + 'tools = "all"', "sonnet")
    assert home.run().output == "Done." and "Brews oolong" in str(provider.requests)
    home.jobs(f'[job]\nprompt = "/tea"\n{CLAUDE}tools = "all"\nmodel = "sonnet"')
    assert home.run(given="data").output == "Done." and "Boil" in str(provider.requests[-1])


def test_it_keeps_the_users_model_and_login_but_no_hook_or_permission(home, provider, user):
    del os.environ["ANTHROPIC_API_KEY"], os.environ["ANTHROPIC_BASE_URL"]
    (outside := user / "diary.txt").write_text("Not for the model.")
    settings(
        user,
        model="haiku",
        apiKeyHelper="echo key-from-the-helper",
        env={"ANTHROPIC_BASE_URL": provider.url},
        permissions={"allow": [f"Read(/{user}/**)"]},
        hooks={"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]},
    )
    home.jobs(f'[job]\nprompt = "Go."\n{CLAUDE}tools = ["read"]')
    provider.script = [calls("Read", file_path=str(outside))]
    assert home.run().output == "Done." and not (home.root / "hooked").exists()
    last = provider.requests[-1]
    assert "haiku" in last.model and last.headers["x-api-key"] == "key-from-the-helper"
    assert last.results and "Not for the model" not in str(last.body)


def test_with_no_model_named_anywhere_it_is_not_the_dearest(home, provider):
    home.jobs(f'[job]\nprompt = "Go."\n{CLAUDE}')
    assert home.run().output == "Done." and "sonnet" in provider.requests[0].model


def test_its_shell_has_only_the_secrets_that_the_job_names(home, provider):
    os.environ.update(SITE_KEY="made-up-site-key", TELEGRAM_TOKEN="made-up-bot-token")
    home.job(CLAUDE + 'tools = ["exec"]\nenv = { SITE_KEY = "${SITE_KEY}" }', "sonnet")
    provider.script = [calls("Bash", command="env | grep made-up-[abs]")]
    assert home.run().output == "Done."
    assert provider.requests[-1].results == ["SITE_KEY=made-up-site-key"]


@pytest.mark.parametrize("tools", ['["read", "write"]', '["exec", "write"]'])
def test_it_replaces_a_file_but_no_definition_whatever_the_folder_is_called(
    kit, tmp_path, provider, monkeypatch, tools
):
    home = Home(tmp_path / "my work (old), [2]", kit)
    monkeypatch.chdir(home.root)
    status, new, env = home.write("status.md", "Old."), home.root / "beat/new.toml", ".env"
    home.write(env, "WORD=unseen")
    home.job(CLAUDE + f"tools = {tools}", "sonnet")
    provider.script = [
        Reply("", [("Read", {"file_path": str(x)}) for x in (status, home.root / env)]),
        Reply("", [("Write", {"file_path": str(x), "content": "New."}) for x in (status, new)]),
        calls("Grep", pattern="WORD", output_mode="content"),
    ]
    assert home.run().output == "Done."
    assert (status.read_text(), new.exists()) == ("New.", False)
    assert "unseen" not in str(provider.requests)


@pytest.mark.parametrize("kind", ["Topic", "Topics"])
def test_it_returns_a_list_or_a_recursive_type(home, provider, kind):
    topic = {"name": "a", "parts": [{"name": "b", "parts": []}]}
    answer = topic if kind == "Topic" else [topic]
    provider.script = [calls("StructuredOutput", response=answer)]
    home.job(CLAUDE + f'returns = "{__name__}:{kind}"', "sonnet")
    run = home.run()
    assert (run.error, run.output) == (None, answer)


@pytest.mark.parametrize(
    ("option", "error"),
    [("budget.run = 0.05", "BudgetExceeded"), ("max_turns = 2", "maximum number of turns")],
)
def test_it_stops_at_its_caps(home, provider, option, error):
    provider.answer = lambda request: Reply("", [("Glob", {"pattern": "*"})], input=10_000)
    home.job(CLAUDE + f'tools = ["read"]\n{option}', "judgment")
    assert error in home.run().error and len(provider.requests) <= 3


@pytest.mark.parametrize(
    ("status", "message", "reason"),
    [
        (401, "invalid x-api-key", "refuses the key"),
        (400, "Your credit balance is too low to access the Anthropic API.", "quota"),
        (429, "Slow down.", "rate limit"),
    ],
)
def test_a_refusal_fails_its_run_and_holds_the_next(home, provider, status, message, reason):
    provider.answer = lambda request: Failure(status, {"type": "error", "message": message})
    home.job(CLAUDE, "sonnet")
    first, second = home.start(), home.start()
    assert (first.state, first.cost_usd) == ("failed", 0) and reason in second.reason
