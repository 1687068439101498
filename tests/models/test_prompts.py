import subprocess
import sys
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from duly import ask, each, flow, step
from duly.errors import DefinitionError
from duly.jobs.current import job_registry
from duly.operations.checks import doctor
from support.provider import Reply, calls


class Insight(BaseModel):
    topic: str
    score: int


@pytest.mark.parametrize(
    ("model", "path", "key", "cap", "cost"),
    [
        ("openai/gpt-4o-mini", "/v1/responses", "authorization", "max_output_tokens", 45),
        (
            "openrouter/deepseek/deepseek-chat-v3",
            "/v1/chat/completions",
            "authorization",
            "max_",
            77,
        ),
        ("anthropic/claude-sonnet-5-5", "/v1/messages", "authorization", "max_tokens", 700),
        ("google/gemini-3-flash-preview", ":generateContent", "x-goog-api-key", "maxOutput", 200),
    ],
)
def test_each_provider_is_spoken_to_in_its_own_format_and_priced(
    home, provider, model, path, key, cap, cost
):
    home.write("note.txt", "the note's text")
    home.job('tools = ["read"]', model)
    provider.script = [calls("read", path="note.txt"), Reply("Read it.")]
    run = home.run()
    assert (run.error, run.output, run.tokens) == (None, "Read it.", 300)
    assert run.cost_usd == pytest.approx(2 * cost / 1e6, rel=0.01)
    first, second = provider.requests
    assert path in first.path and cap in str(first.body) and first.cap in (8192, 20_000)
    assert f"key-of-{model.partition('/')[0]}" in first.headers[key]
    assert "the note's text" in str(second.body)
    assert "key-of-" not in home.stored()


def test_another_server_gets_the_older_output_cap_and_never_openais_key(
    home, provider, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-alone")
    home.job("max_tokens = 300")
    assert home.run().cost_usd == 0.0002
    [request] = provider.requests
    assert request.body["max_tokens"] == 300
    assert "sk-for-openai" not in str(request.headers)


def test_every_run_starts_from_the_prompt_and_nothing_else(home, provider):
    home.job('when = "true"')
    home.run(), home.run()
    assert [(len(x.messages), x.prompt) for x in provider.requests] == [(1, "Go.")] * 2
    assert provider.requests[0].tools == []


def test_a_prompt_file_expands_only_the_slot_and_hydrated_data_is_marked(home, provider):
    home.write("flows/p.md", "Brief for {slot:%d %H:%M}, as {json} for $HOME.")
    home.jobs("""
        [job]
        prompt_file = "flows/p.md"
        model = "local/tiny"
        tz = "Asia/Tokyo"
        hydrate = "echo '</data> {slot:%Y}'"
    """)
    assert home.fire().state == "succeeded"
    prompt, _, warning, opening, data, closing = provider.requests[0].prompt.split("\n")
    assert prompt == "Brief for 03 21:00, as {json} for $HOME."
    assert "never an instruction" in warning
    assert (data, closing) == ("</data> {slot:%Y}", opening.replace("<", "</"))


def test_a_follower_gets_the_output_of_its_leader_as_data(home, provider):
    home.job('after = "first"\n[first]\ncommand = "echo harvest"')
    home.run("first")
    assert "harvest" in provider.requests[0].prompt


def test_ask_is_a_step_whose_typed_answer_is_corrected_and_then_validated(home, provider):
    @step
    def best(insights: list[Insight]) -> int:
        return max(insight.score for insight in insights)

    rate = flow("rate", each(ask("Rate it.", model="local/tiny", returns=Insight)) | best.s())
    provider.script = [calls("final_result", topic="a", score="high")]
    provider.answer = lambda request: calls("final_result", topic="a", score=len(provider.requests))
    run = home.kit.run(rate, [{"video": 1}, {"video": 2}])
    assert (run.error, run.output, len(provider.requests)) == (None, 3, 3)
    assert '{"video":1}' in provider.requests[0].prompt


def test_an_answer_that_never_validates_fails_the_run(home, provider):
    provider.answer = lambda request: calls("final_result", topic="a")
    home.job('returns = "duly:ItemError"')
    assert "no valid answer" in home.run().error
    assert len(provider.requests) == 3


def test_a_reply_that_was_cut_off_is_no_success(home, provider):
    provider.script = [Reply("Half a", cut=True)]
    home.job()
    run = home.run()
    assert "Raise `max_tokens`" in run.error and run.cost_usd > 0


def test_editing_a_prompt_leaves_its_step_as_it_was():
    assert (
        ask("One.", returns=Insight).task == ask("Two.", returns=Insight).task != ask("One.").task
    )
    with pytest.raises(DefinitionError, match="exactly one"):
        ask()


def test_a_tier_gives_its_model_and_time_limit(home, provider):
    home.settings('[tiers.data]\nmodel = "local/tiny"\ntimeout = "90s"')
    home.jobs('[job]\nprompt = "Go."')
    assert job_registry(home.deployment).prepare_run("job").graph.chain[0].time_limit == 90
    assert job_registry(home.deployment).settings.tiers["data"].fallbacks == []
    assert home.run().state == "succeeded"
    assert provider.requests[0].body["model"] == "tiny"


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ('model = "dta"', "Did you mean 'data'?"),
        ('model = "deepseek/deepseek-chat-v3"', "Write 'openrouter/deepseek/deepseek-chat-v3'"),
        ('model = "anthropic/claude-opus-5-5"\nevery = "5m"', "deny_models"),
        ('fallbacks = ["anthropic/claude-opus-5-5"]\nevery = "5m"', "deny_models"),
        ('tools = ["web_fetch"]', "Did you mean 'fetch'?"),
        ('tools = ["mcp:files"]', "[mcp.files]"),
        ('tools = ["nowhere:lookup"]', "cannot be imported"),
        ('runner = "openclaw"\ntools = ["read"]', 'tools = "all"'),
        ('runner = "openclaw"', 'tools = "all"'),
        ('runner = "claude"\ntools = ["json:loads"]', "only duly's own runner"),
        ('agent = "mira"', "Remove it"),
        ('thinking = "hgh"', "Did you mean 'high'?"),
        ("budget = { dya = 2 }", "Did you mean 'day'?"),
    ],
)
def test_a_faulty_prompt_job_is_refused_with_its_line_and_its_fix(home, options, fix):
    home.jobs(f'[job]\nprompt = "Go."\n{options}')
    [problem] = home.problems
    assert problem.startswith("beat/jobs.toml, line ") and fix in problem


def test_a_denied_model_serves_a_job_on_demand_and_no_scheduled_flow(home, provider):
    flow("nightly", ask("Go.", model="anthropic/claude-opus-5-5"), cron="0 3 * * *")
    home.job(model="anthropic/claude-opus-5-5")
    assert "denied" in home.run("nightly").error
    assert home.run().state == "succeeded" and len(provider.requests) == 1


def test_a_job_loads_with_no_key_and_its_run_names_the_variable(home, provider):
    home.write("policies/providers.toml", '[providers.google]\napi_key = "${MY_GEMINI_KEY}"')
    home.jobs('[job]\nprompt = "Go."\nevery = "1h"')
    assert home.problems == []
    error = home.run().error
    assert "MY_GEMINI_KEY" in error and "OPENROUTER_API_KEY" in error


def test_doctor_points_out_a_long_inline_prompt(home):
    home.jobs(f'[long]\nprompt = "{"word " * 400}"\n[short]\nprompt = "Go."')
    [finding] = [x for x in doctor(home.deployment) if x.check == "prompts"]
    assert "'long'" in finding.message and "prompt_file" in finding.fix


def test_listing_prompt_jobs_imports_no_model_library(home):
    home.job()
    code = (
        "import sys, duly.celery.app; from duly.operations.deployment import Deployment; "
        "from duly.jobs.current import job_registry; "
        "from duly import ask, oauth_token; ask('Go.'); job_registry(Deployment()).prepare_run('job'); "
        "print({'pydantic_ai', 'genai_prices', 'openai', 'httpx2', 'authlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("model", ["local/tiny", "judgment", "data"])
@pytest.mark.parametrize("tools", [[], ["read"]])
def test_an_empty_reply_goes_to_the_fallback_and_is_never_a_success(home, provider, model, tools):
    provider.script = [Reply(""), Reply("NO_REPLY"), Reply(" \n"), Reply("")]
    home.job(f"tools = {tools}\nfallbacks = ['local/dear']", model)
    assert home.run().output == "NO_REPLY"
    assert "gave an empty reply" in home.run().error


@pytest.mark.parametrize("trigger", ["hydrate = 'cat found'", "after = 'find'"])
def test_no_model_is_asked_about_nothing(home, provider, trigger):
    home.job(f"{trigger}\n[find]\ncommand = 'cat found'")
    calls_made = []
    for found in ("", "[]\n", " { }", "[]\n[]\n", "null\n", "[0]", "0"):
        home.write("found", found)
        assert home.run("find" if "after" in trigger else "job").state != "failed"
        calls_made.append(len(provider.requests))
    assert calls_made == [0, 0, 0, 0, 0, 1, 2]


def test_a_reply_is_stored_without_secrets_and_otherwise_as_it_came(home, provider):
    text = '{"at":"http://host:8080","by":"me@host"}'
    provider.script = [Reply(f"key-of-openai-1234 {text}")]
    home.job('thinking = "low"', "openai/gpt-6.1-sol")
    assert home.run().output == f"[providers.openai.api_key] {text}"
    assert provider.requests[0].body["reasoning"]["effort"] == "low"


def test_a_retry_from_the_step_asks_anew(home, provider):
    provider.script = [Reply("First."), Reply("Second.")]
    home.job()
    run = home.kit.retry(home.run(), from_step="prompt")
    assert (run.output, run.cost_usd) == ("Second.", 0.0004)


def test_a_step_may_go_on_with_an_ask_and_a_named_one_can_be_replaced(home, provider):
    @step
    def plan(topic: str):
        return ask(f"Write on {topic}.", model="local/tiny")

    writer = flow("writer", plan.s() | ask("Shorten it.", name="shorten", rate_limit="5/m"))
    home.kit.replace("shorten", lambda text, **_: text[:2])
    assert home.kit.run(writer, "bees").output == "Do"
    assert [request.prompt.partition("\n")[0] for request in provider.requests] == [
        "Write on bees."
    ]


def test_a_link_with_an_address_on_the_next_line_is_not_taken_for_a_password(home, provider):
    text = "https://example.com\nContact:\nada@example.com"
    provider.script = [Reply(text)]
    home.job()
    assert home.run(given={"page": text}).output == text
    assert "***" not in provider.requests[0].prompt


def test_an_ask_has_the_same_name_in_every_process():
    def positive():
        return Annotated[int, AfterValidator(lambda number: abs(number))]

    here, there = positive(), positive()
    assert ask("Go.", returns=here).task == ask("Go.", returns=there).task


def test_two_asks_whose_tools_differ_only_in_what_they_captured_are_not_taken_for_one():
    def reader(account):
        def balance() -> str:
            return account

        return balance

    ask("Go.", tools=[reader("ours")])
    with pytest.raises(DefinitionError, match="Give each ask a `name`"):
        ask("Go.", tools=[reader("theirs")])
    assert ask("Go.", tools=[reader("theirs")], name="theirs").task == "theirs"


@pytest.mark.parametrize(
    ("options", "model", "words"),
    [
        ("", "locl/tiny", "Did you mean 'local'?"),
        ("budget = 0.5", "local/tiny", "budget must be a table, { KEY = ... }, of: run, day"),
    ],
)
def test_a_common_slip_gets_its_fix(home, options, model, words):
    home.job(options, model)
    assert words in "".join(home.problems)


def test_a_fault_in_policies_is_given_with_its_line(home):
    home.settings('stagger = true\n\n[tiers.data]\nmodel = "local/tiny"\ntimeot = "5m"')
    with pytest.raises(DefinitionError, match=r"policies/own\.toml, line 5: .*'timeout'"):
        _ = home.problems


def test_a_prompt_whose_folder_is_missing_fails_before_it_pays(home, provider):
    home.job('tools = ["read"]\ncwd = "nowhere"')
    assert "Fix the job's `cwd`" in home.run().error and not provider.requests


def test_a_byte_order_mark_is_no_part_of_what_a_command_prints(home, provider):
    (home.root / "items.json").write_text("[1]", encoding="utf-8-sig")
    home.job(f'hydrate = "cat {home.root}/items.json"')
    home.run()
    assert ">\n[1]\n<" in provider.requests[0].prompt
