"""Who is calling, and what they may see.

With auth, the caller's key must be one from the settings. Its name is the tenant, and the admin key sees every tenant.

Without auth anyone may call, but callers are still kept apart: the tenant is a hash of whatever key was sent. Only a
caller on this machine who sends no key sees every tenant. A page in the user's browser is also on this machine, so
requests from other origins, and for host names that an outsider could own, are refused.
"""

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
from context_proxy.providers.upstream import ADMIN, ANONYMOUS, Caller
from context_proxy.settings.schema import Settings

_PROXY_HEADERS = {"forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"}
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".cluster.local")
_TENANT_HASH_DIGITS = 24
_UNPARSABLE_HOST = "?.?"  # has a dot, so it does not pass for a name on the local network


class Visitor(NamedTuple):
    caller: Caller
    sees_all: bool  # whether it may read every tenant's conversations


class _Key(NamedTuple):
    digest: bytes
    tenant: str
    sees_all: bool


@lru_cache(maxsize=64)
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
        auth = settings.auth
        self._server = settings.server
        self._auth_enabled = auth.enabled
        self.operator_tenant = ADMIN if auth.enabled else ANONYMOUS  # that of a caller who sees every tenant
        self._keys = [_Key(_hash(entry.key), tenant=entry.name, sees_all=False) for entry in auth.keys]
        if auth.admin_key:
            self._keys.append(_Key(_hash(auth.admin_key), tenant=ADMIN, sees_all=True))

    def admit(self, scope: Scope) -> Visitor:
        """Raises ProxyError if the request may not come in."""
        headers = headers_of(scope)
        offered = _offered_keys(headers)
        provider_key = headers.get("x-provider-key")
        if self._auth_enabled:
            _, tenant, sees_all = self._authenticate(offered)
        else:
            # Any page in the user's browser can call loopback: by rebinding its own name, or across origins.
            self._check_host(headers)
            self._check_origin(headers)
            if offered:
                tenant = f"key-{_hash(offered[0]).hex()[:_TENANT_HASH_DIGITS]}"
                sees_all = False
                provider_key = provider_key or offered[0]
            else:
                tenant = ANONYMOUS
                sees_all = "authorization" not in headers and self._is_local(scope, headers)
        if not (provider_key and provider_key.isascii() and provider_key.isprintable()):
            provider_key = None  # it could not be sent on in a header
        return Visitor(Caller(tenant, headers, provider_key, query=scope["query_string"].decode("latin-1")), sees_all)

    def _authenticate(self, offered: list[str]) -> _Key:
        """Every key is compared, as a hash of fixed length, so the time taken says nothing of any of them."""
        matches = []
        for candidate in offered:
            digest = _hash(candidate)
            matches += [key for key in self._keys if hmac.compare_digest(digest, key.digest)]
        if not matches:
            problem = "The key is not one of this proxy's" if offered else "This proxy needs a key"
            message = f"{problem}. Send one from its auth settings as a bearer token or in x-api-key."
            raise ProxyError(401, "invalid_api_key", message)
        return matches[0]

    def _is_local(self, scope: Scope, headers: Mapping[str, str]) -> bool:
        # A reverse proxy on this machine makes every caller look local. It shows in its headers or, as with nginx's
        # defaults, in speaking HTTP/1.0.
        if not _PROXY_HEADERS.isdisjoint(headers) or scope.get("http_version") == "1.0":
            return False
        client = scope.get("client")
        if not client:
            return False
        peer, _ = client
        return is_loopback(self._server.host) and is_loopback(peer) and is_loopback(_hostname(headers.get("host", "")))

    def _check_host(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "")
        name = _hostname(host)
        if not (is_loopback(name) or self._is_own_name(name)):
            message = (
                f"The Host {host[:100]!r} is not allowed without auth. Add it to server.allowed_hosts, or set auth."
            )
            raise ProxyError(403, "host_not_allowed", message)

    def _check_origin(self, headers: Mapping[str, str]) -> None:
        origin = headers.get("origin")
        if origin is None:  # a browser sends none for an image or a link
            allowed = headers.get("sec-fetch-site") not in ("cross-site", "same-site")
        else:
            same_origin = origin.partition("://")[2] == headers.get("host", "")
            allowed = same_origin or origin in self._server.cors_origins or "*" in self._server.cors_origins
        if not allowed:
            message = (
                "A web page of another origin may not call this proxy without auth. Add it to server.cors_origins."
            )
            raise ProxyError(403, "origin_not_allowed", message)

    def _is_own_name(self, name: str) -> bool:
        """An address cannot be rebound, and no outsider can own a name with no dot or under a private suffix."""
        if _is_address(name):
            return True
        if any(fnmatchcase(name, pattern.lower()) for pattern in (*self._server.allowed_hosts, self._server.host)):
            return True
        if is_loopback(self._server.host):
            return name.endswith((".localhost", ".docker.internal"))
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES)


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    """OpenAI's clients send a bearer token and Anthropic's send x-api-key. Some send both."""
    keys = []
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and token.strip():
        keys.append(token.strip())
    if headers.get("x-api-key"):
        keys.append(headers["x-api-key"])
    return keys


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _hash(key: str) -> bytes:
    return hashlib.sha256(key.encode("utf-8", "surrogateescape")).digest()


@lru_cache(maxsize=64)
def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or "localhost"
    except ValueError:
        return _UNPARSABLE_HOST
