import threading

import pytest

from duly import ask, flow
from duly.budgets.costs import costs
from duly.ledger.work import ExecutorClient
from duly.operations import runs
from duly.operations.checks import doctor
from duly.operations.formatting import cost_text
from support import free_port
from support.provider import Failure, Reply, calls

OPENAI, ANTHROPIC = "openai/gpt-4o-mini", "anthropic/claude-sonnet-5-5"
GOOGLE, OPENROUTER = "google/gemini-3-flash-preview", "openrouter/deepseek/deepseek-chat-v3"
RPC = "type.googleapis.com/google.rpc."
SPENT = "You have reached your specified API usage limits. You will regain access on 2027-03-01."
AFTER = {"retry-after": 120}


def google(status, name, message, *details):
    return Failure(status, {"code": status, "status": name, "message": message, "details": details})


def quota(name):
    violation = {"@type": RPC + "QuotaFailure", "violations": [{"quotaId": name}]}
    retry = {"@type": RPC + "RetryInfo", "retryDelay": "120s"}
    return google(429, "RESOURCE_EXHAUSTED", "You exceeded your current quota", violation, retry)


def two_jobs(home, model):
    home.job(f'[other]\nprompt = "Go."\nmodel = "{model}"', model)


@pytest.mark.parametrize(
    ("model", "failure"),
    [
        (OPENAI, Failure(429, {"code": "rate_limit_exceeded", "message": "Slow down"}, AFTER)),
        (ANTHROPIC, Failure(429, {"type": "rate_limit_error", "message": "Slow down"}, AFTER)),
        (GOOGLE, quota("GenerateRequestsPerMinutePerProjectPerModel")),
        (OPENROUTER, Failure(402, {"code": 402, "message": "In-flight budget reached"}, AFTER)),
    ],
)
def test_a_rate_limit_holds_every_run_for_as_long_as_it_says(home, provider, model, failure):
    provider.script = [failure]
    two_jobs(home, model)
    runs = [home.start("job"), home.start("other")]
    assert all(run.state == "waiting" and "rate limit" in run.reason for run in runs)
    home.kit.advance(119)
    assert len(provider.requests) == 1 and home.alerts == []
    home.kit.advance(1)
    assert [home.kit.show(run, settle=False).state for run in runs] == ["succeeded"] * 2


@pytest.mark.parametrize(
    ("model", "failure", "cause"),
    [
        (
            OPENROUTER,
            Failure(402, {"code": 402, "message": "daily spending limit reached"}),
            "quota",
        ),
        (OPENAI, Failure(429, {"code": "insufficient_quota", "message": "No credit"}), "quota"),
        (
            OPENAI,
            Failure(401, {"code": "invalid_api_key", "message": "key-of-openai-1234?"}),
            "key",
        ),
        (
            ANTHROPIC,
            Failure(
                400, {"type": "invalid_request_error", "message": "Your credit balance is too low"}
            ),
            "quota",
        ),
        (GOOGLE, quota("GenerateRequestsPerDayPerProjectPerModel-FreeTier"), "quota"),
        (
            GOOGLE,
            google(
                400,
                "INVALID_ARGUMENT",
                "API key not valid",
                {"@type": RPC + "ErrorInfo", "reason": "API_KEY_INVALID"},
            ),
            "key",
        ),
    ],
)
def test_no_quota_or_a_bad_key_pauses_a_provider_with_one_alert_until_a_probe_succeeds(
    home, provider, model, failure, cause
):
    provider.script = [failure] * 3
    two_jobs(home, model)
    runs = [home.start("job"), home.start("other")]
    home.kit.advance("14m")
    assert len(provider.requests) == 3  # the first, and a probe every five minutes
    [alert] = home.alerts
    assert "is paused" in alert and cause in alert and "key-of-" not in home.stored()
    home.kit.advance("1m")
    assert [home.kit.show(run, settle=False).state for run in runs] == ["succeeded"] * 2
    assert home.alerts == []


@pytest.mark.parametrize(
    ("model", "failure", "others"),
    [
        (GOOGLE, quota("GenerateRequestsPerDayPerProjectPerModel-FreeTier"), "succeeded"),
        (GOOGLE, quota("GenerateRequestsPerDayPerProject"), "waiting"),
        (OPENROUTER, Failure(402, {"message": "You can only afford 900."}), "succeeded"),
        (OPENROUTER, Failure(401, {"message": "Provider returned error"}), "succeeded"),
        (ANTHROPIC, Failure(400, {"type": "invalid_request_error", "message": SPENT}), "waiting"),
    ],
)
def test_one_models_quota_leaves_the_providers_other_models(home, provider, model, failure, others):
    provider.script = [failure]
    home.job(f'[other]\nprompt = "Go."\nmodel = "{model}-lite"', model)
    assert [home.start(name).state for name in ("job", "other")] == ["waiting", others]
    [alert] = home.alerts
    assert (f"{model} is paused" in alert) == (others == "succeeded")


@pytest.mark.parametrize("model", [OPENROUTER, OPENAI])
def test_a_reply_that_the_server_breaks_off_is_paid_for_and_asked_again(home, provider, model):
    code = "server_error" if model == OPENAI else 502
    provider.script = [Reply("Do", error={"code": code, "message": "The provider hung up."})]
    home.job(model=model)
    run = home.run()
    assert (run.output, run.steps[0].attempts) == ("Done.", 2)
    assert run.cost_usd >= 2 * home.run().cost_usd


def test_a_new_key_is_tried_at_once(home, provider):
    provider.script = [Failure(401, {"message": "No"})]
    two_jobs(home, "local/tiny")
    assert home.start("job").state == "waiting"
    home.settings('[providers.local]\napi_key = "a-better-key"')
    assert home.start("other").state == "succeeded" and home.alerts == []


def test_runs_that_wait_for_a_provider_go_on_as_soon_as_it_answers_another(home, provider):
    provider.script = [Failure(401, {"message": "No"})]
    two_jobs(home, "local/tiny")
    waiting = home.start("job")
    home.settings('[providers.local]\napi_key = "a-better-key"')
    home.start("other")
    home.kit.advance("1s")
    assert home.kit.show(waiting, settle=False).state == "succeeded"


def test_a_new_worker_has_the_waiting_runs_try_its_key(home, provider):
    provider.script = [Failure(401, {"message": "No"})]
    home.job()
    waiting = home.start()
    assert [x.check for x in doctor(home.deployment) if "is paused" in x.message] == ["providers"]
    home.settings('[providers.local]\napi_key = "a-better-key"')
    ExecutorClient(home.ledger.connection, home.ledger.values, "new", []).register({})
    home.kit.advance("1s")
    assert home.kit.show(waiting, settle=False).state == "succeeded"


def test_a_fallback_answers_while_the_first_model_is_paused(home, provider):
    provider.script = [Failure(402, {"message": "No credit"})]
    home.job(f'fallbacks = ["{ANTHROPIC}"]')
    assert [home.start().state, home.start().state] == ["succeeded"] * 2
    assert [x.body["model"] for x in provider.requests] == ["tiny", *["claude-sonnet-5-5"] * 2]
    assert len(home.alerts) == 1


@pytest.mark.parametrize(
    ("model", "failure"),
    [
        (OPENAI, Failure(400, {"code": "context_length_exceeded", "message": "Too long"})),
        (
            ANTHROPIC,
            Failure(400, {"type": "invalid_request_error", "message": "prompt is too long"}),
        ),
        (GOOGLE, google(400, "INVALID_ARGUMENT", "The input token count exceeds the maximum")),
        (OPENAI, Failure(429, {"code": "rate_limit_exceeded", "message": "Request too large for"})),
    ],
)
def test_a_context_overflow_is_not_retried_and_advises_batches(home, provider, model, failure):
    provider.answer = lambda request: failure
    home.job('on_failure = "retry"', model)
    error = home.run().error
    assert error.startswith("ContextOverflow") and "batch=" in error
    assert len(provider.requests) == 1


def test_one_forbidden_request_pauses_nobody(home, provider):
    provider.script = [Failure(403, {"code": 403, "message": "Your input was flagged"})]
    home.job(model=OPENROUTER)
    assert "flagged" in home.run().error
    assert home.start().state == "succeeded" and home.alerts == []


def test_a_server_error_is_retried_by_the_step_from_its_last_call(home, provider):
    provider.script = [calls("read", path="."), Failure(500, {"message": "Oops"})]
    home.job('tools = ["read"]')
    run = home.run()
    assert (run.state, run.steps[0].attempts, run.cost_usd) == ("succeeded", 2, 0.0004)
    assert [request.turn for request in provider.requests] == [0, 1, 1]


def test_a_server_that_is_not_there_costs_nothing_and_is_named(home):
    url = f"http://127.0.0.1:{free_port()}/v1"
    home.settings(f'[providers.gone]\nbase_url = "{url}"')
    home.job(model="gone/tiny")
    run = home.run()
    assert url in run.error and run.cost_usd == 0


def test_a_reply_that_was_cut_off_is_not_bought_again_from_a_fallback(home, provider):
    provider.answer = lambda request: Reply("Half a", cut=True)
    home.job(model="data")
    assert "cut off" in home.run().error and len(provider.requests) == 1


def test_a_useless_reply_is_not_bought_again_each_time_that_a_paused_model_is_probed(
    home, provider
):
    cut, no_credit = Reply("Half a", cut=True), Failure(402, {"message": "No credit"})
    provider.answer = lambda request: no_credit if request.body["model"] == "tiny" else cut
    home.job(f'fallbacks = ["{OPENAI}"]')
    run = home.start()
    home.kit.advance("20m")
    assert "cut off" in (home.kit.show(run, settle=False).error or "")
    assert len(provider.requests) == 2


def test_an_empty_list_of_fallbacks_turns_off_those_of_the_tier(home, provider):
    provider.answer = lambda request: Failure(404, {"code": 404, "message": "No such model"})
    home.job("fallbacks = []", "data")
    home.run(), home.kit.run(flow("alone", ask("Go.", fallbacks=[])))
    assert [":generate" in request.path for request in provider.requests] == [True, True]
    home.kit.run(flow("backed", ask("Go.")))
    assert len(provider.requests) == 4


def test_a_reply_that_cannot_be_read_is_retried_and_stands_at_its_worst_case(home, provider):
    provider.script = [Failure(200, None)]
    home.job()
    run = home.run()
    assert (run.output, run.steps[0].attempts) == ("Done.", 2) and run.cost_usd > 8192 * 2e-6


def test_an_outage_is_waited_out_for_as_long_as_the_timeout_and_no_longer(home, provider):
    provider.answer = lambda request: Failure(500, {"message": "Oops"})
    home.job('timeout = "10m"')
    run = home.start()
    for _ in range(2):  # `duly retry` gives it the whole time again
        home.kit.advance("599s")
        assert home.kit.show(run, settle=False).state == "waiting"
        home.kit.advance("2s")
        assert "Oops" in home.kit.show(run, settle=False).error
        runs.retry(home.deployment, runs.find(home.ledger, run.id), None)
    home.kit.advance("5m")
    provider.answer = lambda request: Reply()
    assert home.kit.show(run).state == "succeeded"


def test_an_ask_keeps_to_its_own_max_retries(home, provider):
    provider.answer = lambda request: Failure(500, {"message": "Oops"})
    run = home.kit.run(flow("once", ask("Go.", model="local/tiny", max_retries=1)))
    assert (run.state, len(provider.requests)) == ("failed", 2)


def test_a_hung_model_gives_way_to_its_fallback_once_and_its_cost_is_not_known(home, provider):
    over = threading.Event()

    def answer(request):
        if request.body["model"] == "tiny":
            over.wait()
        return Reply() if request.turn else calls("read", path=".")

    provider.answer = answer
    home.job(f'fallbacks = ["{OPENAI}"]\ntools = ["read"]\ntimeout = "4s"')
    run = home.run()
    over.set()
    assert run.output == "Done."
    assert [x.body["model"] for x in provider.requests] == ["tiny", *["gpt-4o-mini"] * 2]
    report = costs(home.deployment)
    assert 0 < run.known_usd == report.known_usd < report.unconfirmed_usd < report.cost_usd
    assert cost_text(report.cost_usd, report.known_usd).startswith("up to $")
