import pytest
from events.conftest import desk
from jobs.conftest import office
from models.conftest import home, provider

from duly.config.settings import Retention
from duly.ledger.retention import RetentionService

__all__ = ["desk", "home", "office", "provider"]


@pytest.fixture
def retain(kit, tmp_path):
    """Give the kit's ledger an archive. Calling this archives all that is due, as beat would."""
    kit.ledger.archive.folder = tmp_path / "archive"
    service = RetentionService(kit.ledger)

    def retain(wait="8d", **policy):
        kit.advance(wait)
        count = None
        while count != (count := kit.ledger.history.counts()["runs"]):
            while service.run_once(Retention(**policy)) < 0.1:
                pass
        return count

    return retain
