import json
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import Site


@pytest.fixture
def odd_site(tmp_path):
    site = Site(tmp_path / 'a "100%" <$HOME> & co')
    site.env["HOME"] = str(tmp_path / "home")
    return site


def test_systemd_signals_only_duly_and_gives_it_time(odd_site, tmp_path):
    odd_site.env["DULY_REDIS_URL"] = "redis://:hunter22@127.0.0.1:1/0"
    done = odd_site.duly("service", "--json", "--format=systemd", "--user", "--", "-Q", "a b,$c%")
    service = json.loads(done.stdout)
    unit = Path(service["file"]).read_text()
    assert {
        "KillMode=mixed",
        "TimeoutStopSec=960",
        f"WorkingDirectory={str(odd_site.root).replace('%', '%%')}/",
    } <= set(unit.splitlines())
    assert '-m duly up -Q "a b,$$c%%"\n' in unit
    assert "hunter22" not in unit
    assert "DULY_REDIS_URL" in service["notes"][0]
    assert "loginctl enable-linger" in service["enable"]
    assert not (tmp_path / "home").exists()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(odd_site, tmp_path):
    unit = tmp_path / "duly.service"
    odd_site.duly("service", "--format", "systemd", "--system", "-o", unit)
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert unit.name not in done.stderr


def test_launchd_gets_the_same_command_and_time(odd_site):
    service = odd_site.json("service", "--format", "launchd", "--user", "--stop-timeout", "1h")
    job = plistlib.loads(Path(service["file"]).read_bytes())
    assert job["ProgramArguments"] == [sys.executable, "-m", "duly", "up"]
    assert (job["WorkingDirectory"], job["ExitTimeOut"]) == (str(odd_site.root), 3600)
    assert job["KeepAlive"]


def test_an_option_that_up_lacks_is_refused_at_once(odd_site):
    assert "--wrkers" in odd_site.duly("service", "--", "--wrkers", "2", status=2).stderr
