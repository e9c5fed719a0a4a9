"""The fields that tell a gateway or provider how to handle a request's text, and which of them a target takes.

A vendor refuses a field that its protocol lacks, so from one protocol to another only what is valid there is carried.
A gateway takes them all. It is known by the request's having a field that only gateways read.
"""

from collections.abc import Iterable

from context_proxy.providers import catalog
from context_proxy.providers.catalog import Api
from context_proxy.providers.upstream import GATEWAY_FIELDS, Target
from context_proxy.text.jsonio import Object, as_object, as_text

# What a protocol takes from another. Many servers of Chat Completions refuse `store`, and none stores unless asked.
_TAKEN_OVER = {"responses": ("safety_identifier", "store", "metadata"), "messages": ("inference_geo",)}
_LONGEST_USER = {"responses": 64, "messages": 256}


def carried(fields: Object, written_in: str, target: Target, protocol: str) -> Object:
    """For a call to the target in `protocol`. The fields are those of a request that was `written_in` any."""
    if protocol == written_in:
        return _without_refused(fields, protocol) if _is_vendor(target) else fields
    kept = _only(fields, _TAKEN_OVER.get(protocol, ())) | _user_in(protocol, fields)
    if is_for_gateway(fields, target):
        metadata = as_object(kept.get("metadata")) | as_object(fields.get("metadata"))
        return kept | fields | ({"metadata": metadata} if metadata else {})
    return kept if _is_vendor(target) else kept | _only(fields, target.route.forward_fields)


def is_for_gateway(fields: Object, target: Target) -> bool:
    return any(name in fields for name in GATEWAY_FIELDS) and not _is_vendor(target)


def _is_vendor(target: Target) -> bool:
    """At any address but a vendor's own, a server with OpenAI's or Anthropic's API may be a gateway."""
    if not (target.direct or target.traits.takes_any_field) or target.traits.api is Api.AZURE:
        return True
    return target.place.partition("/")[0] in catalog.VENDOR_HOSTS


def _without_refused(fields: Object, protocol: str) -> Object:
    refused = {*GATEWAY_FIELDS}
    if protocol == "chat" and not fields.get("store"):
        refused.add("metadata")
    return _only(fields, fields.keys() - refused)


def _user_in(protocol: str, fields: Object) -> Object:
    names = (fields.get("user"), fields.get("safety_identifier"), as_object(fields.get("metadata")).get("user_id"))
    user = next(filter(None, map(as_text, names)), "")
    if not user or len(user) > _LONGEST_USER.get(protocol, len(user)):
        return {}
    if protocol == "messages":
        return {} if "@" in user else {"metadata": {"user_id": user}}  # Anthropic refuses an email address
    return {"user": user}


def _only(fields: Object, names: Iterable[str]) -> Object:
    return {name: fields[name] for name in names if name in fields}
