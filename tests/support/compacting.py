"""The mock provider with `/responses/compact`."""

import secrets

from aiohttp import web

from testbed.prompts import lines_of, tokens_of
from testbed.provider import Provider, error


class CompactingProvider(Provider):
    """As OpenAI does, it answers with the user's messages and an item that only it can read."""

    def __init__(self, window):
        super().__init__(window)
        self.compact_reply = None  # a Raw, for a server that has no such endpoint
        self.compacted = []  # the bodies that it was sent

    async def _handle(self, request):
        if not request.path.endswith("/responses/compact"):
            return await super()._handle(request)
        body = await request.json()
        self.compacted.append(body)
        tokens, reply = tokens_of(lines_of("responses", body), body), self.compact_reply
        if tokens > self.window:
            text = f"This model's maximum context length is {self.window} tokens. However, your messages resulted in"
            reply = error(400, f"{text} {tokens} tokens.", "context_length_exceeded")
        if reply:
            return web.json_response(reply.body, status=reply.status)
        asked = [{**item, "type": "message"} for item in body["input"] if item.get("role") == "user"]
        sealed = {"type": "compaction", "id": "cmp_1", "encrypted_content": f"sealed-{secrets.token_hex(8)}"}
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        usage = {"input_tokens": tokens, "output_tokens": 9, "total_tokens": tokens + 9, **details}
        head = {"id": "resp_1", "object": "response.compaction", "created_at": 1}
        return web.json_response({**head, "output": [*asked[-1:], sealed], "usage": usage})
