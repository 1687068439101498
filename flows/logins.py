"""Use each OAuth login of `policies/`, since a provider may drop one that lies unused."""

from duly import flow, refresh_tokens

refresh = flow("token-refresh", refresh_tokens.s())
