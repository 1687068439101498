import sys

import pytest

from duly import ask, flow, secrets
from duly.ai.tools import web
from support import free_port
from support import provider_formats as wire
from support.provider import Failure, Loopback, Reply, calls


@pytest.fixture
def use(home, provider):
    """Have a job's model make some tool calls, and return what each gave it."""

    def use(tools, *replies, options=""):
        provider.script = list(replies)
        home.job(f"tools = {tools}\n{options}")
        run = home.run()
        assert run.state == "succeeded", run.traceback
        return provider.requests[-1].results

    return use


def test_a_thin_prompt_reads_its_skill_and_runs_it(home, use):
    home.write("skills/x/SKILL.md", "Count the lines of out/a.txt.")
    results = use(
        '"all"',
        calls("read", path="skills/x/SKILL.md"),
        calls("write", path="out/a.txt", text="one\ntwo\n"),
        calls("edit", path="out/a.txt", old="two", new="2\nthree"),
        calls("exec", command="grep -c . out/a.txt; echo oops >&2; exit 3"),
    )
    assert results[0] == "Count the lines of out/a.txt."
    assert results[3].split() == ["3", "oops", "[exit", "status", "3]"]


def test_a_tool_that_is_not_listed_is_neither_offered_nor_run(home, provider, use):
    use(["read"], calls("exec", command="touch made"))
    assert provider.requests[0].tools == ["read"] and not (home.root / "made").exists()


def test_files_outside_the_folder_secrets_and_definitions_are_closed(home, use):
    outside = home.write("../outside.txt", "private")
    home.write(".env", "A=b")
    (home.root / "link").symlink_to(outside)
    results = use(
        '"all"',
        *(calls("read", path=path) for path in ("../outside.txt", str(outside), "link", ".env")),
        calls("write", path="link", text="changed"),
        calls("write", path="policies/more.toml", text="budget = { day = inf }"),
        calls("edit", path="beat/jobs.toml", old="Go.", new="Stop."),
    )
    assert all(result.startswith("Error: ") for result in results) and len(results) == 7
    assert outside.read_text() == "private"


def test_the_folder_is_the_jobs_cwd_and_a_long_file_comes_in_pages(home, use):
    home.write("work/long.txt", "a" * 50_000 + "end")
    reads = [calls("read", path="long.txt", offset=offset) for offset in (0, 50_000)]
    first, rest, above = use(["read"], *reads, calls("read", path=".."), options='cwd = "work"')
    assert first.endswith("[more from offset 50000]") and rest == "end" and "outside" in above


def test_exec_gets_only_the_secrets_that_its_job_lists_and_the_ledger_gets_none(
    home, provider, use
):
    home.write(".env", "HIDDEN_TOKEN=hidden-value-1\nLISTED_TOKEN=listed-value-2")
    home.kit.engine.workspace.load_env()
    [result] = use(
        ["exec"],
        calls("exec", command='echo "<$HIDDEN_TOKEN> <$GH>"'),
        options='env = { GH = "${LISTED_TOKEN}" }',
    )
    assert result == "<> <listed-value-2>\n"
    assert "listed-value-2" not in home.stored()


def test_a_tool_gets_the_arguments_that_the_model_wrote(home, use):
    home.write(".env", "WORD=made-up-word-77")
    home.kit.engine.workspace.load_env()
    text = "postgres://user:password@localhost/app made-up-word-77\r\n"
    results = use(
        ["write", "read"], calls("write", path="a.txt", text=text), calls("read", path="a.txt")
    )
    assert (home.root / "a.txt").read_bytes().decode() == text == results[1]
    assert "made-up-word-77" not in home.stored()


def test_a_result_past_the_limit_is_an_error_and_not_a_part(use):
    [result] = use(["exec"], calls("exec", command="yes | head -c 100001"))
    assert result.startswith("Error: the call was carried out, but its result has 100,001 char")


@pytest.mark.parametrize("paths", [["a"], ["a", "b"]])
def test_a_model_that_goes_round_in_circles_is_warned_and_then_stopped(home, provider, paths):
    for path in paths:
        home.write(path, "the same")
    provider.script = [calls("read", path=path) for path in paths * 20]
    home.job('tools = ["read"]\non_failure = "retry"')
    assert "5 tool calls in a row only repeated" in home.run().error
    assert len(provider.requests) == len(paths) + 5
    assert "You have made this call before" in str(provider.requests[-1].body)


def test_exec_does_not_wait_for_what_it_left_running(use):
    [result] = use(
        ["exec"], calls("exec", command="(until [ -e go ]; do sleep .05; done) & echo up")
    )
    open("go", "w").close()
    assert result == "up\n"


def test_python_functions_are_tools_and_their_errors_go_to_the_model(home, provider):
    def halve(number: int) -> dict:
        """Halve an even number."""
        if number % 2:
            raise ValueError("it is odd")
        return {"half": number // 2}

    provider.script = [Reply("", [("halve", {"number": 3}), ("halve", {"number": 8})])]
    run = home.kit.run(flow("halves", ask("Go.", model="local/tiny", tools=[halve])))
    assert run.state == "succeeded"
    assert provider.requests[-1].results == ["Error: it is odd", '{"half":4}']


def test_a_job_names_a_function_by_its_path(use):
    assert use(["os.path:basename"], calls("basename", p="a/b")) == ["b"]


def test_an_mcp_servers_tools_come_under_its_name(home, provider, use):
    server = home.write(
        "server.py",
        """
        import os
        from mcp.server.mcpserver import MCPServer

        server = MCPServer("greeter")

        @server.tool()
        def greet(name: str) -> str:
            return f"{os.environ['GREETING']}, {name}"

        for name in ("wave.back", "wave_back", "w" * 100):
            server.tool(name=name)(lambda: "A wave")

        server.run()
        """,
    )
    home.settings(f'[mcp.door]\ncommand = ["{sys.executable}", "{server}"]\nenv.GREETING = "Hi"')
    parked = Failure(429, {}, {"retry-after": 5})
    assert use(["mcp:door"], calls("door_greet", name="Ada"), parked) == ["Hi, Ada"]
    assert len(provider.requests[0].tools) == 4 and "door_wave_back" in provider.requests[0].tools


def test_an_mcp_server_that_does_not_start_says_why_and_one_that_is_down_is_waited_for(home):
    home.settings(f"""
        mcp.near = {{ command = ["sh", "-c", "echo Bad $TOKEN >&2"], env.TOKEN = "unseen-value" }}
        mcp.far.url = "http://127.0.0.1:{free_port()}/mcp"
    """)
    home.job('tools = ["mcp:near"]')
    error = home.run().error
    assert "[mcp.near] did not start" in error and "Bad [" in error and "unseen" not in error
    home.job('tools = ["mcp:far"]')
    assert home.start().state == "waiting"


@pytest.fixture
def pages(monkeypatch):
    """A web server on loopback, to which every name resolves."""

    async def resolve(host, port):
        return ["127.0.0.1"]

    def respond(handler, body):
        server.seen.append((handler.headers["host"].partition(":")[0], handler.path))
        if handler.path == "/moved":
            return 302, {"location": f"http://inner.test:{server.server_port}/"}, b""
        return 200, {}, b"x" * 10**6 if handler.path == "/large" else b"the page"

    monkeypatch.setattr(web, "resolve", resolve)
    with Loopback(respond) as server:
        server.seen = []
        yield server


def test_fetch_reaches_a_private_address_only_if_it_is_listed_also_after_a_redirect(
    home, use, pages
):
    listed = f"wiki.test:{pages.server_port}"
    home.settings(f'fetch_private = ["{listed}"]')
    urls = [f"http://{listed}/", f"http://{listed}/large", f"http://{listed}/moved", pages.url]
    page, large, *refused = use(["fetch"], *(calls("fetch", url=url) for url in urls))
    assert page == "the page" and len(large) < 101_000
    assert all("not a public address" in result for result in refused)
    assert pages.seen == [("wiki.test", path) for path in ("/", "/large", "/moved")]


def test_fetch_takes_no_other_scheme(home, use):
    [result] = use(["fetch"], calls("fetch", url=(home.root / "beat/jobs.toml").as_uri()))
    assert "not an http or https URL" in result


def test_secrets_and_definitions_that_are_links_are_closed_where_they_really_are(home, use):
    (home.root / ".env").symlink_to(home.write("config/production", "A=b"))
    (home.root / "policies").rename(home.root / "rules")
    (home.root / "policies").symlink_to(home.root / "rules")
    results = use(
        '"all"',
        *(calls("read", path=path) for path in (".env", "config/production")),
        *(calls("write", path=f"{folder}/more.toml", text="") for folder in ("policies", "rules")),
    )
    assert [result.startswith("Error: ") for result in results] == [True] * 4


def test_no_secret_that_policies_hold_reaches_a_model_or_the_ledger(home, use):
    home.settings("""
        providers.spare = { base_url = "http://127.0.0.1:1", api_key = "unseen-value-1" }
        mcp.far = { url = "http://127.0.0.1:1", headers = { X-Api-Key = "unseen-value-2" } }
        mcp.near = { command = ["notes"], env = { TOKEN = "unseen-value-3", MODE = "readable" } }
        [oauth.post]
        token_url = "http://127.0.0.1:1"
        client_id = "duly"
        client_secret = "unseen-value-4"
        refresh_token = "unseen-value-5"
    """)
    [result] = use(["read"], calls("read", path="policies/own.toml"))
    assert "unseen-value" not in result + home.stored() and "closed to tools" in result


def test_a_tools_result_is_exact_for_the_model_and_its_secret_is_not_stored(home, provider):
    def settings() -> dict:
        """Return the settings."""
        return {"key": 'first "line"\nsecond-line'}

    secrets.learn(settings()["key"], "a key")
    provider.script = [calls("settings")]
    home.kit.run(flow("peek", ask("Go.", model="local/tiny", tools=[settings])))
    assert provider.requests[-1].results == [r'{"key":"first \"line\"\nsecond-line"}']
    assert "second-line" not in home.stored()


def test_tool_calls_that_share_an_id_keep_their_own_results(home, provider, use, monkeypatch):
    def one_id(reply, request):
        body = write(reply, request)
        for call in body["choices"][0]["message"]["tool_calls"] or ():
            call["id"] = "call_0"
        return body

    write = wire._chat
    monkeypatch.setattr(wire, "_chat", one_id)
    home.write("a", "first"), home.write("b", "second")
    both = Reply("", [("read", {"path": "a"}), ("read", {"path": "b"})])
    assert use(["read"], both) == ["first", "second"]


def test_a_model_may_not_write_into_the_environment_that_workers_run_in(home, use, monkeypatch):
    monkeypatch.setattr("sys.prefix", str(home.root / "venv"))
    [result] = use(["write"], calls("write", path="venv/lib/sitecustomize.py", text=""))
    assert "may not change" in result and not (home.root / "venv").exists()


def test_secrets_are_known_by_telling_names_and_settings_are_not(monkeypatch):
    monkeypatch.setenv("SMTP_PASS", "horse/battery 9")
    monkeypatch.setenv("PROXY_AUTH", "disabled")
    assert secrets.redact("disabled ?p=horse%2Fbattery%209") == "disabled ?p=[SMTP_PASS]"
    link = "http://wiki:8080?to=ada@example.com"
    assert secrets.redact(link) == link
