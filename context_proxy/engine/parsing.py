"""From the bytes of a request to its parts."""

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import ProxyError
from context_proxy.protocols.base import ProtocolAdapter, Request
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


async def parse_request(data: bytes, adapter: ProtocolAdapter) -> Request:
    return await run_sized(lambda: adapter.parse(parse_body(data, adapter.field)), json_bytes=len(data))


def parse_body(data: bytes, messages_field: str) -> Object:
    try:
        body = jsonio.loads(data)
        if isinstance(body, dict):
            # Messages and tools are resent at every turn, so each is checked only when it is first read.
            jsonio.check_depth([value for key, value in body.items() if key not in (messages_field, "tools")])
    except ValueError as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
        raise ProxyError(400, "invalid_json", f"The request body is not valid JSON: {cause}.") from None
    if not isinstance(body, dict):
        raise ProxyError(400, "invalid_json", "The request body must be a JSON object.")
    return body
