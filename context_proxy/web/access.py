"""Who is calling, and what they may see."""

import hashlib
import hmac
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.types import Scope

from context_proxy.errors import ProxyError
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Settings

ADMIN = "(admin)"
ANONYMOUS = "(anonymous)"
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".cluster.local")


class Visitor(NamedTuple):
    caller: Caller
    sees_all: bool


@lru_cache(64)
def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def headers_of(scope: Scope) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("utf-8", "surrogateescape") for name, value in scope["headers"]}


class Access:
    def __init__(self, settings: Settings) -> None:
        self._server, auth = settings.server, settings.auth
        self._enabled = auth.enabled
        self._keys = [(_hash(entry.key), entry.name, False) for entry in auth.keys]
        self._keys += [(_hash(auth.admin_key), ADMIN, True)] if auth.admin_key else []

    def admit(self, scope: Scope) -> Visitor:
        headers = headers_of(scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [
            key for key in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key")) if key
        ]
        provider_key = headers.get("x-provider-key")
        if self._enabled:
            tenant, sees_all = self._authenticate(offered)
        else:
            self._refuse_web_pages(headers)
            tenant = f"key-{_hash(offered[0]).hex()[:24]}" if offered else ANONYMOUS
            sees_all = not offered and "authorization" not in headers and self._is_local(scope, headers)
            provider_key = provider_key or next(iter(offered), None)
        usable = provider_key if provider_key and provider_key.isascii() and provider_key.isprintable() else None
        return Visitor(Caller(tenant, headers, usable), sees_all)

    def _authenticate(self, offered: list[str]) -> tuple[str, bool]:
        """Every key is compared, as a hash of fixed length, so the time taken says nothing of any of them."""
        hashes = list(map(_hash, offered))
        found = [entry[1:] for given in hashes for entry in self._keys if hmac.compare_digest(given, entry[0])]
        if not found:
            problem = "The key is not one of this proxy's" if offered else "This proxy needs a key"
            raise ProxyError(
                401, "invalid_api_key", f"{problem}. Send one from its auth settings as a bearer token or in x-api-key."
            )
        return found[0]

    def _is_local(self, scope: Scope, headers: Mapping[str, str]) -> bool:
        peer = (scope.get("client") or ("",))[0]
        direct = not any(name in headers for name in _PROXY_HEADERS) and scope.get("http_version") != "1.0"
        return direct and all(map(is_loopback, (self._server.host, peer, _hostname(headers.get("host", "")))))

    def _refuse_web_pages(self, headers: Mapping[str, str]) -> None:
        """Any page in the user's browser can call loopback: across origins, or by rebinding its own name."""
        host = headers.get("host", "")
        if not (is_loopback(name := _hostname(host)) or self._is_own_name(name)):
            problem = (
                f"The Host {host[:100]!r} is not allowed without auth. Add it to server.allowed_hosts, or set auth."
            )
            raise ProxyError(403, "host_not_allowed", problem)
        origin, allowed = headers.get("origin"), self._server.cors_origins
        if origin is None:
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        else:
            foreign = origin.partition("://")[2] != host and origin not in allowed and "*" not in allowed
        if foreign:
            problem = (
                "A web page of another origin may not call this proxy without auth. Add it to server.cors_origins."
            )
            raise ProxyError(403, "origin_not_allowed", problem)

    def _is_own_name(self, name: str) -> bool:
        """An address cannot be rebound, and no outsider can own a name with no dot or under a private suffix."""
        try:
            return bool(ip_address(name))
        except ValueError:
            if any(fnmatchcase(name, pattern.lower()) for pattern in (*self._server.allowed_hosts, self._server.host)):
                return True
            if is_loopback(self._server.host):
                return name == "localhost" or name.endswith((".localhost", ".docker.internal"))
            return "." not in name or name.endswith(_PRIVATE_SUFFIXES)


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode("utf-8", "surrogateescape")).digest()


@lru_cache(64)
def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or "localhost"
    except ValueError:
        return "?.?"
