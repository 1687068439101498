"""The tool `fetch`. A model may be steered by what it reads, so it reaches only public addresses."""

import asyncio
import socket
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address, ip_network

import httpx2

from duly.ai.loading import load_once

_MAX_REDIRECTS, _MAX_BYTES, _TIMEOUT = 5, 99_000, 30
_NAT64 = ip_network("64:ff9b::/96")


@dataclass
class WebTools:
    private: list[str]  # HOST or HOST:PORT, which may be fetched though not public

    async def fetch(self, url: str) -> str:
        """Get a web page or another text by its http or https URL."""
        target, tls = httpx2.URL(url), await load_once(httpx2.create_ssl_context)
        async with asyncio.timeout(_TIMEOUT):
            for _ in range(_MAX_REDIRECTS + 1):
                # Connect to the address that was checked: a second DNS look-up might give another.
                pinned = target.copy_with(host=await self._address(target))
                headers = {"Host": target.netloc.decode(), "Accept-Encoding": "identity"}
                headers["User-Agent"] = "duly"  # some sites refuse a library's own
                name = {"sni_hostname": target.raw_host.decode()}
                async with (
                    httpx2.AsyncClient(verify=tls, trust_env=False, timeout=_TIMEOUT) as http,
                    http.stream("GET", pinned, headers=headers, extensions=name) as response,
                ):
                    if not response.has_redirect_location:
                        return await _text(response)
                    target = target.join(response.headers["location"])
        raise ValueError(f"{url} redirects more than {_MAX_REDIRECTS} times")

    async def _address(self, url: httpx2.URL) -> str:
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(f"{url} is not an http or https URL")
        port = url.port or (443 if url.scheme == "https" else 80)
        addresses = await resolve(url.raw_host.decode(), port)
        listed = {url.host, f"{url.host}:{port}"} & set(self.private)
        if not listed and not all(map(_is_public, addresses)):
            raise PermissionError(
                f"{url.host} is not a public address, and `fetch_private` does not list it"
            )
        return min(addresses, key=lambda address: ":" in address)  # not every host has IPv6


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(each[4][0]) for each in found]


def _is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):  # if it embeds an IPv4 address, judge that
        translated = ip_address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not address.is_multicast


async def _text(response: httpx2.Response) -> str:
    body = b""
    async for chunk in response.aiter_raw():  # not decompressed, so the limit bounds its memory
        if len(body := body + chunk) > _MAX_BYTES:
            break
    if b"\0" in body or response.headers.get("content-encoding", "identity") != "identity":
        raise ValueError("the answer is not plain text")
    text = body[:_MAX_BYTES].decode(response.encoding or "utf-8", "replace")
    status = f"[status {response.status_code}]\n" * (not response.is_success)
    return status + text + "\n[the rest is left out]" * (len(body) > _MAX_BYTES)
