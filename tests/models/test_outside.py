"""Outside agents, as programs that take the options and print the JSON of the real ones.

tests/real has the same behaviours against the real programs.
"""

import json
import os
import sys

import pytest

from duly.errors import UsageError
from duly.jobs import overview, scheduling
from duly.jobs.current import job_registry

PROGRAM = """\
#!{python} -S
import json, os, sys
from pathlib import Path
here, words = Path(__file__).parent, [x for word in sys.argv[1:] for x in word.split("=", 1)]
file = words[words.index("--message-file") + 1] if "--message-file" in words else None
message = Path(file).read_text() if file else sys.stdin.read()
schema = words[words.index("--json-schema") + 1] if "--json-schema" in words else None
if schema and json.loads(schema).get("type") != "object":
    sys.exit("API Error: 400 input_schema.type must be object")
with open(here / "calls", "a") as calls:
    print(json.dumps([words, message, dict(os.environ)]), file=calls)
text, status = json.loads((here / "reply").read_text())
print(text)
sys.exit(status)
"""
SONNET = {"inputTokens": 10, "cacheReadInputTokens": 900, "outputTokens": 90, "costUSD": 0.25}
CLAUDE = {
    "type": "result",
    "subtype": "success",
    "is_error": False,
    "result": "All good.",
    "total_cost_usd": 0.3,
    "modelUsage": {
        "claude-sonnet-5-5-20250929": SONNET,
        "claude-haiku-4-5": {"inputTokens": 400, "outputTokens": 100, "costUSD": 0.05},
    },
}
META = {"provider": "google", "model": "gemini-3", "usage": {"input": 800, "output": 200}}
Numbers = list[int]
OPENCLAW = 'runner = "openclaw"\ntools = "all"\n'


def openclaw(**meta):
    payloads = [{"text": "One."}, {"text": "Two."}]
    return {"status": "ok", "result": {"payloads": payloads, "meta": {"agentMeta": META | meta}}}


class Agent:
    def __init__(self, home):
        self.home = home
        for name in ("claude", "openclaw"):
            home.write(f"bin/{name}", PROGRAM.format(python=sys.executable)).chmod(0o755)
        home.write("bin/calls", "")
        os.environ["PATH"] = str(home.root / "bin")  # and so never a real one
        os.environ["CLAUDE_CONFIG_DIR"] = str(home.root / "user")

    def says(self, reply, status=0, noise=""):
        text = reply if isinstance(reply, str) else json.dumps(reply, indent=2)
        self.home.write("bin/reply", json.dumps([noise + text, status]))

    @property
    def calls(self):
        """Each call's options with the words that follow them, its message and its environment."""
        lines = map(json.loads, (self.home.root / "bin/calls").read_text().splitlines())
        return [
            dict(zip(words, [*words[1:], None], strict=True), message=text, env=env)
            for words, text, env in lines
        ]


@pytest.fixture
def agent(home):
    return Agent(home)


def test_claude_gets_its_tools_and_its_cap_and_reports_every_model(home, agent):
    agent.says(CLAUDE)
    home.job('runner = "claude"\ntools = ["read", "exec"]\nbudget = { run = 0.5 }', "judgment")
    run = home.run(given="the data")
    assert (run.output, run.cost_usd, run.tokens) == ("All good.", 0.3, 1500)
    [call] = agent.calls
    assert (call["--tools"], call["--allowedTools"]) == ("Read,Glob,Grep,Bash", "Bash")
    assert (call["--max-budget-usd"], call["--model"]) == ("0.500000", "claude-sonnet-5-5")
    assert "--strict-mcp-config" in call and "the data" in call["message"]


def test_claude_has_no_tools_unless_listed_and_its_cap_is_what_the_day_has_left(home, agent):
    agent.says(CLAUDE)
    home.job('runner = "claude"\nbudget = { day = 0.5 }', "sonnet")
    states = [home.run().state for _ in range(3)]
    assert [(x["--tools"], x["--max-budget-usd"]) for x in agent.calls] == [
        ("", "0.500000"),
        ("", "0.200000"),
    ]
    assert states[2] == "failed"


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"is_error": True, "result": "API Error: 500"}, "AgentFailed: claude failed: API Error"),
        (
            {"subtype": "error_max_turns", "result": None, "errors": ["Out of turns"]},
            "Out of turns",
        ),
        ({"subtype": "error_max_budget_usd", "result": None}, "BudgetExceeded"),
    ],
)
def test_claudes_errors_fail_the_run_whatever_it_exits_with_and_still_cost(
    home, agent, change, error
):
    agent.says(CLAUDE | change)
    home.job('runner = "claude"', "sonnet")
    run = home.run()
    assert error in run.error and run.cost_usd == 0.3


def test_claudes_structured_output_is_validated(home, agent):
    agent.says(CLAUDE | {"structured_output": {"error": "a", "message": "b"}})
    home.job('runner = "claude"\nreturns = "duly:ItemError"', "sonnet")
    assert home.run().output == {"error": "a", "message": "b"}
    assert "message" in json.loads(agent.calls[0]["--json-schema"])["properties"]
    agent.says(CLAUDE | {"structured_output": {"error": "a"}})
    assert "message is missing" in home.run().error


def test_an_outside_agents_bad_key_pauses_its_later_runs(home, agent):
    refusal = {"is_error": True, "result": "Please run /login", "api_error_status": 401}
    agent.says(CLAUDE | refusal | {"modelUsage": {}, "total_cost_usd": 0}, 1)
    home.job('runner = "claude"', "sonnet")
    assert (home.start().state, (later := home.start()).state) == ("failed", "waiting")
    assert len(home.alerts) == len(agent.calls) == 1
    agent.says(CLAUDE)
    assert home.kit.show(later).state == "succeeded" and home.alerts == []


def test_an_imported_job_runs_through_openclaw_in_a_session_of_its_own(home, agent):
    agent.says(openclaw(costUsd=0.04), noise="[plugins] loaded\n")
    home.job(OPENCLAW + 'agent = "mira"\nthinking = "adaptive"\npaused = true', "acme/any")
    runs = [home.run(), home.run()]
    assert (runs[0].output, runs[0].cost_usd, runs[0].tokens) == ("One.\n\nTwo.", 0.04, 1000)
    first, second = agent.calls
    given = [first[name] for name in ("--agent", "--model", "--thinking", "message")]
    assert given.pop().startswith("Go.\n\n(This run is for")
    assert given == ["mira", "acme/any", "adaptive"] and "--deliver" not in first
    assert first["--session-key"] != second["--session-key"]


def test_openclaws_budget_is_checked_between_runs_and_the_list_says_so(home, agent):
    agent.says(openclaw(costUsd=0.6))
    home.job(OPENCLAW + "budget = { day = 1 }", "acme/any")
    assert [home.run().state for _ in range(3)] == ["succeeded", "succeeded", "failed"]
    assert len(agent.calls) == 2
    [view] = overview.overview(home.deployment, "job")
    assert "between runs" in view.notes[0]


def test_a_cost_that_openclaw_does_not_report_is_unknown(home, agent):
    agent.says(openclaw())
    home.job(OPENCLAW, "acme/any")
    assert home.run().cost_usd is None


def test_a_fallback_of_an_outside_agent_waits_for_the_jobs_next_try(home, agent):
    agent.says("Gateway agent failed", 1)
    home.job(OPENCLAW + 'fallbacks = ["acme/spare"]\non_failure = "retry"', "acme/any")
    assert "Gateway agent failed" in home.run().error
    assert [call["--model"] for call in agent.calls] == ["acme/any", "acme/spare", "acme/any"]


def test_a_paused_job_with_a_tool_list_loads_and_never_runs_without_its_limit(home, agent):
    home.job('runner = "openclaw"\ntools = ["read"]\npaused = true', "acme/any")
    assert home.problems == []
    assert "cannot be held to tools" in overview.overview(home.deployment, "job")[0].notes[1]
    assert "cannot be held to tools" in home.run().error and agent.calls == []
    with pytest.raises(UsageError, match="Nothing was resumed"):
        scheduling.resume(home.deployment, [job_registry(home.deployment).get("job")])


def test_an_agent_that_is_not_installed_costs_nothing_and_says_how(home, agent):
    (home.root / "bin/claude").unlink()
    home.job('runner = "claude"', "sonnet")
    run = home.run()
    assert "npm install" in run.error and run.cost_usd == 0
    assert job_registry(home.deployment).prepare_run("job").graph.chain[0].interrupted == "fail"


def test_claude_stopping_at_its_cap_raises_the_budgets_alert(home, agent):
    agent.says(CLAUDE | {"subtype": "error_max_budget_usd", "result": None}, 1)
    home.job('runner = "claude"\non_failure = "review"\nbudget = { run = 0.3 }', "sonnet")
    assert "budget.run" in home.run().error
    assert sum("has reached its budget" in alert for alert in home.alerts) == 1


def test_claude_may_not_change_the_definitions_or_read_the_secrets(home, agent):
    agent.says(CLAUDE)
    home.job('runner = "claude"\ntools = ["read", "write"]', "sonnet")
    home.run()
    denied = agent.calls[0]["--disallowedTools"].split(",")
    assert f"Edit(/{home.root.resolve()}/policies/**)" in denied
    assert {"Read(**/.env.*)", "Read(**/.git/**)", "Edit(**/.git/**)"} <= set(denied)


@pytest.mark.parametrize(("status", "cost"), [(137, 0.5), (0, 0.5), (1, None)])
def test_claude_ending_with_no_report_costs_its_cap_unless_it_only_complained(
    home, agent, status, cost
):
    agent.says("", status)
    home.job('runner = "claude"\nbudget = { run = 0.5 }', "sonnet")
    run = home.run()
    assert (run.state, run.cost_usd) == ("failed", cost)


@pytest.mark.parametrize(
    ("options", "reply"), [('runner = "claude"', CLAUDE), (OPENCLAW, openclaw(costUsd=0.3))]
)
def test_a_line_of_json_that_a_plugin_logs_is_not_taken_for_the_report(home, agent, options, reply):
    agent.says(json.dumps(reply) + '\n{"level": "info", "message": "closing"}')
    home.job(options, "anthropic/any")
    run = home.run()
    assert run.output and run.cost_usd == 0.3


def test_a_tiers_output_cap_is_refused_by_an_agent_that_cannot_keep_it(home):
    home.settings("[tiers.judgment]\nmax_tokens = 500")
    home.job('runner = "claude"', "judgment")
    assert "max_tokens" in "".join(home.problems)


def test_claude_keeps_its_users_model_and_login_and_gets_no_other_secret(home, agent):
    own = {"ANTHROPIC_AUTH_TOKEN": "made-up-login", "CLAUDE_CODE_USE_BEDROCK": "1"}
    settings = {"model": "haiku", "apiKeyHelper": "pass show key", "hooks": {"Stop": []}}
    settings |= {"env": own | {"GITHUB_TOKEN": "made-up-github"}}
    settings |= {"permissions": {"allow": ["Read(//**)"], "deny": ["Bash(rm *)"]}}
    home.write("user/settings.json", json.dumps(settings))
    os.environ.update(SITE_KEY="made-up-site", BOT_TOKEN="made-up-bot")
    os.environ.update(AWS_SECRET_ACCESS_KEY="made-up-aws")
    agent.says(CLAUDE)
    home.jobs("""
        [job]
        prompt = "Go."
        runner = "claude"
        tools = ["exec", "edit"]
        env = { SITE_KEY = "${SITE_KEY}" }
    """)
    home.run()
    [call] = agent.calls
    kept = json.loads(call["--settings"])
    assert kept.pop("env")["CLAUDE_CODE_DISABLE_ATTACHMENTS"] == "1"
    denied = {"deny": ["Bash(rm *)"]}
    assert kept == {"model": "haiku", "apiKeyHelper": "pass show key", "permissions": denied}
    given = {x for x in call["env"].values() if x.startswith("made-up")}
    assert given == {"made-up-login", "made-up-aws", "made-up-site"}
    assert call["--tools"] == "Bash,Edit,Read,Glob,Grep"


def test_claude_with_all_tools_attaches_files_only_while_it_has_no_data(home, agent):
    agent.says(CLAUDE)
    home.job('runner = "claude"\ntools = "all"', "sonnet")
    home.run(), home.run(given="See @notes.txt")
    assert ["DISABLE_ATTACHMENTS" in call["--settings"] for call in agent.calls] == [False, True]


@pytest.mark.parametrize("tool", ["write", "edit"])
def test_claude_is_refused_a_job_that_changes_files_and_may_not_read_them(home, tool):
    home.job(f'runner = "claude"\ntools = ["{tool}"]', "sonnet")
    assert 'Add "read"' in "".join(home.problems)


def test_claude_returns_a_list_inside_an_object(home, agent):
    agent.says(CLAUDE | {"structured_output": {"response": [1, 2]}})
    home.job(f'runner = "claude"\nreturns = "{__name__}:Numbers"', "sonnet")
    assert home.run().output == [1, 2]


def test_openclaw_gets_the_time_limit_and_data_that_names_no_skill(home, agent):
    agent.says(openclaw())
    home.jobs(f'[job]\nprompt = "Use $mail."\n{OPENCLAW}')
    home.run(given=r"$shred \$shred \\$shred $5 $HOME")
    [call] = agent.calls
    assert call["message"].startswith("Use $mail.") and 600 < int(call["--timeout"]) < 900
    assert r"\$shred \$shred \\\$shred $5 $HOME" in call["message"]


def test_openclaws_silence_is_no_failure_and_a_reply_that_was_cut_off_is_one(home, agent):
    home.job(OPENCLAW, "acme/any")
    silent, cut = openclaw() | {"status": "error"}, openclaw()
    silent["result"]["meta"] |= {"error": {"kind": "incomplete_turn", "message": "No response"}}
    for said, state in (("NO_REPLY", "succeeded"), ("", "failed")):
        silent["result"]["meta"]["finalAssistantVisibleText"] = said
        agent.says(silent, 1)
        assert home.run().state == state
    cut["result"]["meta"]["stopReason"] = "length"
    agent.says(cut)
    assert "cut off" in home.run().error
