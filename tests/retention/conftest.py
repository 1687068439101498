import pytest
from events.conftest import desk
from jobs.conftest import office
from models.conftest import home, provider

from duly.config.settings import Retention
from duly.ledger.retention import RetentionService

__all__ = ["desk", "home", "office", "provider"]


@pytest.fixture(params=["sqlite", "postgres"])
def either_database(request, kit, retain):
    """Run a test on each kind of history. Those that use only `retain` have SQLite."""
    if request.param == "postgres":
        kit.ledger.location.url = request.getfixturevalue("postgres").new_database()
    return request.param


@pytest.fixture
def retain(kit, tmp_path):
    """Give the kit's ledger a history. Calling this saves and trims all that is due, as beat would."""
    kit.ledger.location.root, kit.ledger.location.url = tmp_path, ""
    service = RetentionService(kit.ledger)

    def retain(wait="8d", config=None, **policy):
        kit.advance(wait)
        service.save()
        while service.maintain(
            config.settings.retention if config else Retention(**policy), config
        ):
            pass
        return kit.ledger.history.counts()["runs"]

    return retain
