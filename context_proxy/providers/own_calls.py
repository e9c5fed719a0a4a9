"""What the proxy's own calls take over from the request that they serve.

A gateway or provider masks, retains, routes and attributes a request by some of its fields and headers. A call for a
summary, notes, query words or embeddings holds the same text, so to the same address it carries them too.

A job has the caller of the request that started it, and reads only that request's history. So a request that joins
the job sends nothing of its own under another's fields.
"""

from context_proxy.immutable import replace
from context_proxy.providers import handling, wire
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Origin, Target, UpstreamResponse
from context_proxy.text.jsonio import Object


def preferred_protocol(providers: Providers, target: Target, caller: Caller) -> str | None:
    """The request's own, if the call has fields to carry: another protocol may have no place for them."""
    origin = _origin_at(providers, target, caller)
    return origin.protocol if origin and origin.fields and target.speaks(origin.protocol) else None


async def send(providers: Providers, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
    """As `Providers.send`, for a call on the caller's behalf."""
    origin = _origin_at(providers, target, caller)
    if origin:
        own, asked = target.route, origin.target.route
        forwarded = {
            "forward_headers": own.forward_headers + asked.forward_headers,
            "forward_fields": asked.forward_fields,
        }
        target = replace(target, route=own.model_copy(update=forwarded))
        body = body | handling.carried(origin.fields, origin.protocol, target, protocol)
    return await providers.send(target, protocol, body, wire.for_own_call(target, caller))


def _origin_at(providers: Providers, target: Target, caller: Caller) -> Origin | None:
    """The request, if it may go to the same address as a call to this target."""
    origin = caller.origin
    if origin is None:
        return None
    answering = (origin.target, *map(providers.resolve, origin.target.route.fallbacks))
    return origin if any(target.place == other.place for other in answering) else None
