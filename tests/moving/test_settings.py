"""What a job takes from its runner's settings: tools, models, chats and skills."""

import pytest

ALL = ["read", "write", "edit", "exec", "fetch", "search"]
TIMES = {"kind": "cron", "expr": "30 9 * * *", "tz": "UTC"}
SKILL = "---\nname: x\ndescription: Does a thing.\n---\n"


def take(home, runner, settings, **changes):
    """Import one job from a runner's folder, and return its table and its notes."""
    file, job = {
        "hermes": ("config.yaml", {"prompt": "Go."}),
        "nanobot": ("config.json", {"payload": {"kind": "agent_turn", "message": "Go."}}),
        "openclaw": ("openclaw.json", {"payload": {"kind": "agentTurn", "message": "Go."}}),
    }[runner]
    home.source(settings, f"{runner}/{file}")
    job |= {"id": "a", "name": "Job", "schedule": TIMES} | changes
    return home.one([job], name=f"{runner}/cron/jobs.json")


def allowing(*tools):
    return {"payload": {"message": "Go.", "toolsAllow": tools}}


def addresses(home, table):
    names = [table["deliver"]] if isinstance(table["deliver"], str) else table["deliver"]
    return [home.policies["channels"][name]["url"].rpartition("/")[2] for name in names]


@pytest.mark.parametrize(
    ("runner", "settings", "job", "tools"),
    [
        ("hermes", {"agent": {"disabled_toolsets": ["terminal", "web"]}}, {}, ALL[:3]),
        ("hermes", {"agent": {"disabled_toolsets": ["code_execution"]}}, {}, ALL),
        (
            "hermes",
            {"agent": {"disabled_toolsets": ["terminal"]}},
            {"enabled_toolsets": ["terminal", "search"]},
            ["search"],
        ),
        ("hermes", {"platform_toolsets": {"cron": ["web"]}}, {}, ["fetch", "search"]),
        ("hermes", {"platform_toolsets": {"cron": []}}, {}, []),
        ("nanobot", {"tools": {"exec": {"enable": False}, "web": {"enable": False}}}, {}, ALL[:3]),
        ("openclaw", {}, allowing("group:openclaw"), ["fetch", "search"]),
        ("openclaw", {"tools": {"deny": ["group:fs", "Web_*"]}}, {}, ["exec"]),
        ("openclaw", {"tools": {"deny": ["apply_patch", "sessions_*"]}}, {}, ALL),
        ("openclaw", {"tools": {"exec": {"security": "deny"}}}, allowing("exec", "read"), ["read"]),
        ("openclaw", {"tools": {"profile": "messaging", "alsoAllow": ["read"]}}, {}, ["read"]),
        (
            "openclaw",
            {
                "tools": {"profile": "minimal", "deny": ["exec"]},
                "agents": {"entries": {"b": {"tools": {"profile": "full", "allow": ["e*"]}}}},
            },
            {"agentId": "B"},
            ["edit"],
        ),
        ("openclaw", {"agents": {"list": [{"id": "main", "tools": {"deny": ["*"]}}]}}, {}, []),
        ("openclaw", {"tools": 7, "agents": {"list": [None], "entries": []}}, {}, ALL),
    ],
)
def test_a_job_gets_no_tool_that_its_runner_kept_from_it(home, runner, settings, job, tools):
    assert take(home, runner, settings, **job)[0]["tools"] == tools


def test_a_shell_that_loses_its_sandbox_is_pointed_out(home):
    settings = {"agents": {"defaults": {"sandbox": {"mode": "non-main"}}}}
    assert "had a sandbox" in take(home, "openclaw", settings)[1]


def nanobots(model, *keyed, **defaults):
    providers = {"groq": {"apiKey": ""}} | {name: {"apiKey": "k"} for name in keyed}
    agents = {"defaults": {"model": model, **defaults}}
    return {"agents": agents, "providers": providers, "model_presets": {"b": {"model": "gpt-5"}}}


@pytest.mark.parametrize(
    ("runner", "settings", "models"),
    [
        ("hermes", {"model": {"model": "gpt-5", "provider": "openai-api"}}, ["openai/gpt-5"]),
        (
            "hermes",
            {
                "model": {"default": "big", "provider": "xai"},
                "cron": {"model": "small", "model_provider": "groq"},
                "fallback_providers": [{"provider": "openrouter", "model": "a/b"}, None],
                "fallback_model": {"provider": "anthropic", "model": "claude-opus-4-6"},
            },
            ["groq/small", "openrouter/a/b"],
        ),
        ("nanobot", nanobots("anthropic/claude-x", "openai", modelPreset="b"), ["openai/gpt-5"]),
        ("nanobot", nanobots("qwen3-max", "openrouter", "dashscope"), ["dashscope/qwen3-max"]),
        ("nanobot", nanobots("openai/gpt-5", "aihubmix"), ["aihubmix/openai/gpt-5"]),
        ("nanobot", nanobots("openai-codex/gpt-5", "openrouter"), ["openai/gpt-5"]),
        (
            "nanobot",
            nanobots("a/b", "openrouter", fallbackModels=["b"]),
            ["openrouter/a/b", "openrouter/gpt-5"],
        ),
        (
            "openclaw",
            {"agents": {"entries": {"main": {"model": {"primary": "gpt", "fallbacks": ["opus"]}}}}},
            ["openai/gpt-5.4"],
        ),
    ],
)
def test_a_job_keeps_the_models_that_its_runner_chose(home, runner, settings, models):
    table, _ = take(home, runner, settings)
    assert [table["model"], *table.get("fallbacks", [])] == models


def test_a_job_may_take_as_many_turns_as_before(home):
    assert take(home, "hermes", {"agent": {"max_turns": 150}})[0]["max_turns"] == 150
    assert take(home, "nanobot", {})[0]["max_turns"] == 200


@pytest.mark.parametrize(
    ("has_homes", "deliver", "origin", "chats"),
    [
        (True, "telegram", "telegram", ["5:9"]),
        (False, "telegram", "telegram", ["7"]),
        (True, "origin", None, ["5:9"]),
        (True, "origin", "api_server", ["5:9"]),
        (True, "origin,all,telegram", "telegram", ["7", "5:9", "%2BC0123456"]),
    ],
)
def test_hermess_home_chats_are_found(home, has_homes, deliver, origin, chats):
    variables = "TELEGRAM_HOME_CHANNEL=5\nTELEGRAM_CRON_THREAD_ID=9"
    home.source(variables * has_homes, "hermes/.env")
    settings = {"SLACK_HOME_CHANNEL": "C0123456"} if has_homes else {}
    origin = origin and {"platform": origin, "chat_id": 7}
    table, _ = take(home, "hermes", settings, deliver=deliver, origin=origin)
    assert addresses(home, table) == chats


@pytest.mark.parametrize(
    ("job", "chat"),
    [
        ({"delivery": {"to": "telegram:7"}}, "7"),
        ({"delivery": {"channel": "last", "to": "telegram:7"}}, "7"),
        ({"delivery": {"channel": "telegram:7"}}, "7"),
        ({"sessionKey": "agent:main:telegram:group:-100:topic:5"}, "-100:5"),
        ({"sessionKey": "agent:main:slack:channel:c0123456"}, "%2BC0123456"),
        ({"sessionKey": "agent:a:telegram:direct:8", "delivery": {"to": "telegram:7"}}, "7"),
    ],
)
def test_openclaws_other_ways_to_name_a_chat(home, job, chat):
    assert addresses(home, take(home, "openclaw", {}, **job)[0]) == [chat]


def test_only_jobs_for_one_chat_share_a_channel(home):
    chats = [
        {"channel": "discord:1"},
        {"channel": "discord", "to": "channel:1"},
        {"channel": "1001"},
        {"channel": "1002"},
        {"channel": "last"},
    ]
    home.take([{"schedule": TIMES, "message": "Go.", "delivery": chat} for chat in chats])
    first, second, *others = (table["deliver"] for table in home.tables.values())
    assert first == second and len({first, *others}) == 4
    assert home.policies["channels"][others[-1]]["own"]


def test_a_hermes_job_gets_the_skills_that_its_prompt_names(home):
    for name in ("research/arxiv", "notes", ".archive/old"):
        home.source(SKILL, f"hermes/skills/{name}/SKILL.md")
    table, _ = take(home, "hermes", {}, prompt="Use the arXiv skill, and not the old one.")
    assert table["skills"] == [str(home.folder / "hermes/skills/research/arxiv")]


def test_a_shared_skill_that_the_workspace_overrides_is_no_fault(home):
    folders = ["openclaw/workspace/skills", "openclaw/skills"]
    for folder in folders:
        home.source(SKILL, f"{folder}/x/SKILL.md")
    assert take(home, "openclaw", {})[0]["skills"] == [str(home.folder / x) for x in folders]
    (again,) = home.take_file(home.folder / "openclaw/cron/jobs.json").jobs
    assert not [need for need in again.needs if need.startswith("a fix")]


@pytest.mark.parametrize(
    ("prompt", "note"),
    [
        ("Run `hermes cron list`.", "calls `hermes cron`"),
        ("Read /srv/notes/today.md.", "reach /srv/notes/today.md only if"),
        ("Read /srv/app/a.md and https://example.com/a/b, in ~/.hermes config.", None),
    ],
)
def test_what_only_the_old_runner_could_do_is_pointed_out(home, prompt, note):
    job = {"prompt": prompt, "enabled_toolsets": ["file"], "workdir": "/srv/app"}
    _, notes = take(home, "hermes", {}, **job)
    assert note in notes if note else notes.startswith("It now uses the default model")
