"""What holds with real workers, real signals and calls that are truly parallel."""

import os
import signal
import threading

from duly.budgets.accounts import Accounts
from duly.operations import inbox, runs
from support import alive, kill_family, until
from support.provider import Reply, calls, policies


def test_kill_9_in_a_ten_call_run_repeats_only_the_call_in_flight(model_site, provider):
    site, killed = model_site, threading.Event()

    def answer(request):
        if request.turn == 5:
            killed.wait(60)
        if request.turn == 9:
            return Reply("Nine.")
        return calls("exec", command=f"echo {request.turn} >> acts")

    provider.answer = answer
    site.write("beat/jobs.toml", '[job]\nprompt = "Go."\nmodel = "local/tiny"\ntools = ["exec"]\n')
    site.write("acts", "")
    worker = site.worker()
    run = site.json("run", "job")["id"]
    until(lambda: len(provider.requests) == 6)
    [executor] = [x for x in site.ledger.history.executors() if x["holds"]]
    os.kill(executor["pid"], signal.SIGKILL)
    until(lambda: not alive(executor["pid"]))
    killed.set()
    view = site.wait(run)
    assert view.output == "Nine." and worker.poll() is None
    assert [request.turn for request in provider.requests] == [0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9]
    assert (site.root / "acts").read_text().split() == list("012345678")
    [lost] = [charge for charge in site.ledger.spend.charges(run) if charge.unsettled]
    assert lost.uses[0].usd > 8192 * 2e-6
    assert view.cost_usd == round(10 * 0.0002 + lost.uses[0].usd, 9)


def test_a_call_is_only_reserved_until_its_run_is_cancelled(model_site, provider):
    site, over = model_site, threading.Event()
    provider.answer = lambda request: over.wait(60) and Reply()
    site.write("beat/jobs.toml", '[job]\nprompt = "Go."\nmodel = "local/tiny"\n')
    site.worker()
    run = site.json("run", "job")["id"]
    until(lambda: provider.requests)
    [call] = Accounts(site.ledger).under_way()
    assert (call.run, call.name, call.model) == (run, "job", "local/tiny")
    site.ledger.runs.cancel(run, "No.")
    until(lambda: not Accounts(site.ledger).under_way())
    report = site.json("costs")
    over.set()
    assert (report["reserved_usd"], report["unconfirmed_usd"]) == (0, call.usd)


def test_a_tool_call_that_a_crash_interrupted_waits_for_a_person(model_site, provider):
    site = model_site
    provider.script = [calls("exec", command="echo sent >> acts; kill -9 $PPID")]
    site.write("beat/jobs.toml", '[job]\nprompt = "Go."\nmodel = "local/tiny"\ntools = ["exec"]\n')
    site.worker()
    run = site.json("run", "job")["id"]
    [item] = until(lambda: inbox.items(site.ledger))
    assert "echo sent" in item.question
    site.duly("reject", item.id)
    site.wait(run)
    assert (site.root / "acts").read_text() == "sent\n"
    assert len(provider.requests) == 2 and "no result" in provider.requests[1].results[0]


def test_200_parallel_calls_against_a_dollar_spend_most_of_it_and_no_more(model_site, provider):
    site, billed = model_site, []

    def answer(request):
        cap = request.body["max_tokens"]
        billed.append((100 * 2 + min(cap, 700) * 10) / 1e6)
        return Reply(output=min(cap, 700), cut=cap < 700)

    provider.answer = answer
    site.flows("""
        spender = flow(
            "spender", each(ask("Go.", model="judgment"), errors="keep"), budget={"run": 1}
        )
    """)
    site.worker(), site.worker()
    view = site.wait(site.call("spender", list(range(200))), timeout=120)
    print(f"spent {sum(billed):.4f} in {len(billed)} calls")
    assert 0.80 <= sum(billed) <= 1
    assert view.cost_usd == round(sum(billed), 9)
    assert {x["error"] for x in view.output if x != "Done."} == {"BudgetExceeded"}
    assert len(list(site.ledger.history.inbox())) == 1


def test_a_reservation_that_a_lost_host_left_is_spent_and_blocks_nothing(model_site, provider):
    site, killed = model_site, threading.Event()
    provider.answer = lambda request: killed.wait(60) and Reply()
    site.write(
        "beat/jobs.toml", '[job]\nprompt = "Go."\nmodel = "local/tiny"\nbudget = { run = 0.02 }\n'
    )
    worker = site.worker()
    run = site.json("run", "job")["id"]
    until(lambda: provider.requests)
    kill_family(worker)
    killed.set()
    site.worker()
    assert 0.016 < site.wait(run).cost_usd <= 0.02
    assert provider.requests[1].body["max_tokens"] < 2000  # all that was left


def test_a_time_limit_kills_a_tools_process_and_spares_the_loop(model_site, provider):
    site = model_site
    provider.answer = lambda request: (
        calls("exec", command="echo $PPID > loop; sleep 600 & echo $! > child; wait")
        if request.tools
        else Reply()
    )
    site.write(
        "beat/jobs.toml",
        """
        [warm]
        prompt = "Go."
        model = "local/tiny"
        [job]
        prompt = "Go."
        model = "local/tiny"
        tools = ["exec"]
        timeout = "3s"
        """,
    )
    site.worker()
    site.wait(site.json("run", "warm")["id"])
    run = site.json("run", "job")["id"]
    assert "time limit" in site.wait(run, "failed").error
    until(lambda: not alive((site.root / "child").read_text()))
    assert alive((site.root / "loop").read_text())
    log = [line.text for line in runs.log(site.ledger, runs.find(site.ledger, run))]
    assert "local/tiny: 100 tokens in, 50 out, $0.00020" in log and "exec(" in str(log)


def test_a_sample_from_the_command_line_needs_nothing_running(private_site, provider):
    site = private_site
    site.write("policies/providers.toml", policies(provider))
    site.flows(
        'digest = flow("digest", each(ask("Go.", model="local/tiny")), every="1d", input=[*range(500)])'
    )
    printed = site.duly("run", "digest", "--sample", 2).stdout
    assert "2 of 500 items cost $0.00040" in printed
    assert site.json("run", "digest", "--sample", 1)["sample"]["month_usd"] == 3
    assert "about $0.10, and a month of 30 runs $3.00" in printed
    assert "Total: $0.00060" in site.duly("costs").stdout
    assert "$0.00020" in site.duly("show", "digest").stdout
