"""docker-compose.yml, without a container engine: its very commands, run as plain processes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import yaml

from duly.server.private import find_program
from support import free_port, kill_family, until
from support.postgres import program

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
DOCKERFILE = (ROOT / "ops/Dockerfile").read_text()


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_compose_accepts_the_file_once_there_is_a_password(tmp_path):
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)

    def validate(secrets):
        (tmp_path / ".env").write_text(secrets)
        return subprocess.run(
            ["docker-compose", "config"], cwd=tmp_path, capture_output=True, text=True
        )

    refused, accepted = validate(""), validate("REDIS_PASSWORD=abc123\nPOSTGRES_PASSWORD=def456\n")
    assert refused.returncode and re.search(r"Add a \w+_PASSWORD", refused.stderr)
    assert accepted.returncode == 0, accepted.stderr
    assert "redis://:abc123@redis:6379/0" in accepted.stdout
    assert "postgresql://duly:def456@postgres:5432/duly" in accepted.stdout


def test_only_loopback_is_published_and_the_image_has_no_root_user_or_secret():
    assert [port for x in SERVICES.values() for port in x.get("ports", ())] == [
        "127.0.0.1:8040:8040"
    ]
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.M) == ["1000"]
    copied = {x for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.M) for x in line.split()}
    allowed = re.findall(r"^!(.*)", (ROOT / "ops/Dockerfile.dockerignore").read_text(), re.M)
    assert copied == set(allowed) and all((ROOT / name).exists() for name in copied)
    assert not copied & {".", ".env"}


def test_the_services_become_healthy_and_run_the_workspace(tmp_path, postgres):
    """Only addresses are changed, to loopback and free ports. Postgres is the tests' own."""
    history = postgres.new_database()
    for folder in re.findall(r"^COPY (\w+) \1$", DOCKERFILE, re.M):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "beat/probe.toml").write_text('[probe]\nevery = "1s"\ncommand = "echo up"')
    port, web, processes = str(free_port()), str(free_port()), {}
    programs = (sys.executable, find_program(), program("pg_isready"))
    folders = [*(Path(x).parent for x in programs), os.environ["PATH"]]

    def here(text):
        if text.startswith("postgresql://"):
            return history
        text = re.sub("^postgres$", "127.0.0.1", text).replace("5432", str(postgres.port))
        text = re.sub(r"\$\{REDIS_PASSWORD[^}]*\}", "abc123", text).replace("$$", "$")
        text = re.sub(r"(?<=@)redis(?=:)|(?<=-h )redis|0\.0\.0\.0", "127.0.0.1", text)
        return text.replace("6379", port).replace("8040", web)

    def inside(name):
        given = {key: here(value) for key, value in SERVICES[name]["environment"].items()}
        return {"cwd": tmp_path, "env": {"PATH": os.pathsep.join(map(str, folders)), **given}}

    def start(name, *more):
        command = [*map(here, SERVICES[name]["command"]), *more]
        processes[name] = subprocess.Popen(command, **inside(name))

    def is_healthy(name):
        kind, *test = map(here, SERVICES[name]["healthcheck"]["test"])
        done = subprocess.run(test, shell=kind == "CMD-SHELL", capture_output=True, **inside(name))
        return done.returncode == 0

    def duly(*words):
        done = subprocess.run(["duly", *words, "--json"], capture_output=True, **inside("web"))
        return json.loads(done.stdout)

    try:
        assert not is_healthy("redis")
        start("redis", "--bind", "127.0.0.1", "--port", port)
        until(lambda: is_healthy("redis") and is_healthy("postgres"))
        assert not is_healthy("beat") and not is_healthy("web")
        for name in ("worker", "beat", "web"):
            start(name)
        for name in ("web", "beat", "worker"):
            until(lambda name=name: is_healthy(name), 90)
        until(lambda: duly("runs", "probe", "--state", "succeeded"))
        with psycopg.connect(history, autocommit=True) as database:
            until(lambda: database.execute("SELECT 1 FROM runs WHERE name = 'probe'").fetchall())
        assert [x for x in duly("doctor") if x["check"] != "disk" and x["level"] == "error"] == []
    finally:
        for process in processes.values():
            kill_family(process)
