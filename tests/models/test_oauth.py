import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs

import pytest

from duly import flow, oauth_token, refresh_tokens, secrets, step
from duly.oauth.steps import TokenRefused
from duly.oauth.tokens import Tokens
from support.provider import Loopback


@pytest.fixture
def issuer(home):
    """A token endpoint that replaces the refresh token at each use, and takes none twice."""

    def respond(handler, body):
        form = {name: value for name, [value] in parse_qs(body.decode()).items()}
        server.asked += 1
        if server.faults:
            return server.faults.pop(0)
        if (form["grant_type"], form["client_secret"]) != ("refresh_token", "client-secret"):
            return 401, {}, {"error": "invalid_client"}
        if form["refresh_token"] != f"refresh-token-{server.serial}":
            return 400, {}, {"error": "invalid_grant"}
        server.serial += 1
        tokens = {f"{x}_token": f"{x}-token-{server.serial}" for x in ("access", "refresh")}
        return 200, {}, tokens | {"token_type": "Bearer", "expires_in": 3600}

    with Loopback(respond) as server:
        server.serial, server.asked, server.faults = 0, 0, []
        home.write(".env", "MAIL_REFRESH=refresh-token-0")
        home.settings(f"""
            [oauth.mail]
            token_url = "{server.url}/token"
            client_id = "duly"
            client_secret = "client-secret"
            refresh_token = "${{MAIL_REFRESH}}"
        """)
        yield server


def test_a_token_is_replaced_before_it_expires_by_one_caller_at_a_time(home, issuer):
    with ThreadPoolExecutor(8) as callers:
        for wait, token in [(0, 1), ("54m", 1), ("2m", 2), ("3d", 3)]:
            home.kit.advance(wait)
            assert set(callers.map(oauth_token, ["mail"] * 8)) == {f"access-token-{token}"}
    assert issuer.asked == 3


def test_another_host_goes_on_from_the_rotated_token(home, issuer):
    oauth_token("mail")
    shutil.rmtree(home.root / ".duly/tokens")
    home.kit.advance("2h")
    assert oauth_token("mail") == "access-token-2"


def test_a_rotated_token_that_never_reached_the_ledger_is_not_lost(home, issuer, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Tokens, "store", lambda *_: 1 / 0)
        oauth_token("mail")
    home.kit.advance("2h")
    assert oauth_token("mail") == "access-token-2"


def test_no_token_is_stored_or_shown_in_the_clear(home, issuer):
    @step
    def careless() -> None:
        print(token := oauth_token("mail"))
        raise RuntimeError(f"Bearer {token}")

    assert "[the access token of mail]" in home.kit.run(flow("careless", careless.s())).error
    files = "".join(path.read_text() for path in (home.root / ".duly/tokens").iterdir())
    assert "-token-" not in home.stored() + files


def test_a_busy_provider_is_a_connection_error_and_no_reason_to_sign_in_again(home, issuer):
    faults = {429: "rate_limit_exceeded", 503: "internal_failure", 400: "temporarily_unavailable"}
    issuer.faults = [(status, {}, {"error": error}) for status, error in faults.items()]
    for _ in faults:
        with pytest.raises(ConnectionError, match="for now"):
            oauth_token("mail")
    assert (home.alerts, oauth_token("mail")) == ([], "access-token-1")


def test_a_revoked_token_raises_one_alert_until_someone_signs_in_again(home, issuer, monkeypatch):
    issuer.serial = 7
    for _ in range(2):
        with pytest.raises(TokenRefused, match="Sign in again"):
            oauth_token("mail")
    assert len(home.alerts) == 1
    monkeypatch.setenv("MAIL_REFRESH", "refresh-token-7")
    assert home.kit.run(flow("token-refresh", refresh_tokens.s())).output == ["mail"]
    assert home.alerts == []


@pytest.mark.parametrize(("wait", "error"), [(0, None), ("2h", "the access token of mail")])
def test_a_token_stored_by_reference_is_read_by_a_process_that_never_asked_for_it(
    home, issuer, wait, error
):
    home.write("token", oauth_token("mail"))
    home.jobs('[job]\nhydrate = "cat token"\ncommand = "test -e go && cmp - token"')
    run = home.run()
    assert run.state == "failed" and "access-token-1" not in home.stored()
    home.kit.advance(wait)
    oauth_token("mail")  # after two hours, this replaces it
    secrets._learned.clear()
    secrets._all_spellings.cache_clear()
    home.write("go", "")
    run = home.kit.retry(run)
    assert error in run.error if error else run.state == "succeeded", run.error
