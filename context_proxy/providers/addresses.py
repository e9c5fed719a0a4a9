"""From an `api_base` as people paste it to the URL of each endpoint."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

from context_proxy.providers.catalog import Api

PATHS = {
    "chat": "chat/completions",
    "responses": "responses",
    "compact": "responses/compact",
    "messages": "messages",
    "embeddings": "embeddings",
}
_ENDPOINT = re.compile(r"/(?:chat/completions|responses|messages|embeddings)\Z")
_LOOPBACK = re.compile(r"\A127\.0\.0\.1(?=:|\Z)")
_VERSIONED = re.compile(r"/(?:v1|openai|openapi)\Z")
_AZURE_SUFFIX = re.compile(r"/openai(?:/deployments/(?P<deployment>[^/]+))?\Z")
_AZURE_UNDATED_VERSIONS = ("v1", "preview", "latest")
# In Azure's dated API these belong to a deployment. The others, such as files and responses, belong to the resource.
_AZURE_DEPLOYMENT_PATHS = ("chat/", "completions", "embeddings", "audio/", "images/")


class Address(NamedTuple):
    given: str
    base: str  # with no query, endpoint or final slash
    query: str = ""  # goes with every request
    api: Api = Api.OPENAI
    deployment: str = ""  # if an Azure URL names one

    @property
    def origin(self) -> str:
        url = urlsplit(self.base)
        return f"{url.scheme}://{url.netloc}"

    @property
    def api_version(self) -> str | None:
        return parse_qs(self.query).get("api-version", [None])[0]

    def url(self, path: str, *, model: str, query: str = "") -> str:
        """`path` is relative to the base, as in "chat/completions", or with a leading slash to the origin."""
        if path.startswith("/"):
            return self.origin + path + (f"?{query}" if query else "")
        queries = "&".join(filter(None, (self.query, query)))
        folder = self._azure_folder(path, model) if self.api is Api.AZURE else ""
        return f"{self.base}{folder}/{path}" + (f"?{queries}" if queries else "")

    def _azure_folder(self, path: str, model: str) -> str:
        if self.api_version is None or self.api_version in _AZURE_UNDATED_VERSIONS:
            return "/openai/v1"
        if path.startswith(_AZURE_DEPLOYMENT_PATHS):
            return f"/openai/deployments/{self.deployment or quote(model, safe='')}"
        return "/openai"


def place_of(url: str) -> str:
    """The host and path of an `api_base`, without what may differ between two spellings of it."""
    parts = urlsplit(url)
    host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return _LOOPBACK.sub("localhost", host) + _ENDPOINT.sub("", parts.path.rstrip("/")).removesuffix("/v1")


def read_address(url: str, api: Api, *, has_own_key: bool, api_version: str | None = None) -> Address:
    """`has_own_key` says that the route settles its key itself. `api_version` is Azure's, if the URL has none."""
    address, _, query = url.partition("#")[0].partition("?")
    base = _ENDPOINT.sub("", address.rstrip("/"))
    if api is Api.ANTHROPIC:
        # Anthropic's SDK adds the /v1 itself, so people write the address with it or without.
        return Address(url, base.removesuffix("/v1") + "/v1", query, api)
    if api is Api.CLOUD:
        # The clouds also have compatible endpoints that take a plain key.
        return Address(url, base, query, Api.OPENAI if has_own_key and _VERSIONED.search(base) else api)
    if api is not Api.AZURE or base.endswith("/v1"):
        return Address(url, base, query)

    if api_version and "api-version=" not in query:
        query = "&".join(filter(None, (query, f"api-version={quote(api_version)}")))
    suffix = _AZURE_SUFFIX.search(base)
    if suffix:
        return Address(url, base[: suffix.start()], query, api, suffix["deployment"] or "")
    return Address(url, base, query, api)
