"""Timeouts for a REST catalog's requests, for which PyIceberg has none."""

import time
from typing import override

import requests
from pyiceberg.catalog.rest.auth import OAuth2TokenProvider
from pyiceberg.typedef import Properties

from orca_core.errors import InvalidOption

# The names are those of Iceberg's Java client.
_DEFAULT_TIMEOUTS_MS = {
    "rest.client.connection-timeout-ms": 10_000,
    "rest.client.socket-timeout-ms": 60_000,
}


def parse_timeouts(properties: Properties) -> tuple[float, float]:
    """Returns the connection timeout and the read timeout, in seconds."""
    seconds = []
    for name, default in _DEFAULT_TIMEOUTS_MS.items():
        text = str(properties.get(name, default))
        if not text.isdecimal() or int(text) == 0:
            raise InvalidOption(f'{name} must be a positive integer, got "{text}".')
        seconds.append(int(text) / 1000)
    return seconds[0], seconds[1]


class TimeoutTokenProvider(OAuth2TokenProvider):
    def __init__(self, provider: OAuth2TokenProvider, timeouts: tuple[float, float]) -> None:
        vars(self).update(vars(provider))
        self._timeouts = timeouts

    @override
    def _refresh_token(self) -> None:
        response = requests.post(
            self.token_url,
            data={"grant_type": "client_credentials", "scope": self.scope},
            headers={"Authorization": self._client_secret_header},
            timeout=self._timeouts,
        )
        response.raise_for_status()
        body = response.json()
        if (lifetime := body.get("expires_in", self.expires_in)) is None:
            raise InvalidOption(f"{self.token_url} sent no expires_in. Set auth.oauth2.expires_in.")
        self._token = body["access_token"]
        # Values from environment variables and PyIceberg's configuration file are strings.
        self._expires_at = int(time.monotonic() + float(lifetime) - float(self.refresh_margin))
