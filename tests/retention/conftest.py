import importlib.util
from pathlib import Path

import pytest

from duly.jobs.retention import Retainer
from duly.policies.retention import Retention

_spec = importlib.util.spec_from_file_location(
    "offices", Path(__file__).parents[1] / "jobs/conftest.py"
)
_spec.loader.exec_module(_offices := importlib.util.module_from_spec(_spec))
office = _offices.office


@pytest.fixture
def retain(kit, tmp_path):
    """Give the kit's ledger an archive. Calling this archives all that is due, as beat would."""
    kit.ledger.archive.folder = tmp_path / "archive"
    retainer = Retainer(kit.ledger)

    def retain(wait="8d", **policy):
        kit.advance(wait)
        count = None
        while count != (count := kit.ledger.history.counts()["runs"]):
            while retainer.round(Retention(**policy)) < 0.1:
                pass
        return count

    return retain
