"""The `[oauth.NAME]` tables of `policies/`."""

from typing import Literal

from pydantic import Field

from duly.config.base import ConfigModel
from duly.config.files import Url
from duly.config.settings import Settings


class OAuthClient(ConfigModel):
    token_url: Url
    client_id: str
    client_secret: str | None = Field(default=None, repr=False)
    refresh_token: str = Field(repr=False)
    """The first refresh token. duly keeps those that follow it.

    Leave it in place until you sign in again. The later ones are in `.duly/tokens/` and the ledger,
    encrypted with a key that is made from this one.
    """
    auth: Literal["post", "basic"] = "post"
    """How the client's secret is sent."""


class OAuthSettings(Settings):
    expanded_on_use = ("oauth",)

    oauth: dict[str, OAuthClient] = {}
    """OAuth logins that duly keeps alive."""


SETTINGS = [OAuthSettings]
