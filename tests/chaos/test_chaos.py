"""The short form of the chaos run, and proof that its checker can fail."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "ops/chaos"
PLANTS = runpy.run_path(str(CHAOS / "plants.py"))["PLANTS"]

pytestmark = pytest.mark.timeout(400)


def chaos(folder, options):
    command = [sys.executable, CHAOS / "run.py", "--json", *options.split()]
    environment = os.environ | {"TMPDIR": str(folder)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.long
def test_the_promise_holds_through_a_storm_of_faults_and_a_freeze_of_everything(tmp_path):
    status, report = chaos(tmp_path, "--runs 800 --faults 30 --seconds 8 --freeze 4")
    assert {check: found for check, found in report["violations"].items() if found} == {}
    assert (status, report["faults"]) == (0, 30)
    assert report["runs"] > 800 and report["steps run again"] > 0
    assert report["states"]["cancelled"] > 0 and report["states"]["failed"] > 0


@pytest.mark.long
def test_the_checker_catches_every_planted_fault(tmp_path):
    """Some plants show only if a fault strikes at the right moment, so those get another storm."""
    missed = list(PLANTS)
    for seed in (1, 2, 3):
        options = f"--seed {seed} --runs 1000 --faults 12 --seconds 10 --freeze 4"
        options += f" --plant {' '.join(missed)} --only kill_executor freeze_host"
        status, report = chaos(tmp_path, options)
        found = str(report["violations"])
        if not (missed := [name for name in missed if PLANTS[name][0] not in found]):
            break
    assert (status, missed) == (1, [])
