"""An agent on each protocol's real SDK, streamed through the SDK's own helper or not."""

from typing import NamedTuple

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.clients import body_for
from tests.support.rig import NO_TLS

CLIENT_KEY = "key-of-the-client"
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "look", "parameters": _SCHEMA}}],
    "responses": [{"type": "function", "name": "look", "parameters": _SCHEMA}],
    "messages": [{"name": "look", "input_schema": _SCHEMA}],
}
_SDK_FIELDS = ("parsed", "parsed_arguments", "parsed_output", "index")


class Got(NamedTuple):
    """A reply as the SDK has it."""

    text: str
    calls: list[str]  # their IDs
    stop: str
    input_tokens: int
    output_tokens: int
    whole: dict


class SdkAgent:
    """It keeps its history in its protocol's own form, and adds each reply to it as the SDK gave it."""

    def __init__(self, rig, protocol, stream, name="talk"):
        self.protocol, self.stream, self.history = protocol, stream, []
        self._system = {}  # in Messages it is no part of the history
        options = {"api_key": CLIENT_KEY, "max_retries": 0, "default_headers": {"x-conversation-id": name}}
        if protocol == "messages":
            self.sdk = anthropic.Anthropic(base_url=rig.url, http_client=_http_client(anthropic), **options)
        else:
            self.sdk = openai.OpenAI(base_url=f"{rig.url}/v1", http_client=_http_client(openai), **options)

    def send(self, *messages, **extra):
        """`messages` are in the form of Chat Completions."""
        body = body_for(self.protocol, list(messages))
        history = [*self.history, *body.get("messages", []), *body.get("input", [])]
        if "system" in body:
            self._system = {"system": body["system"]}
        options = {"model": "chat", "tools": TOOLS[self.protocol], **self._system, **extra}
        got, items = getattr(self, f"_{self.protocol}")(history, options)
        self.history = [*history, *items]
        return got

    def _chat(self, history, options):
        if self.stream:
            state = ChatCompletionStreamState()
            options |= {"stream": True, "stream_options": {"include_usage": True}}
            for chunk in self.sdk.chat.completions.create(messages=history, **options):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.sdk.chat.completions.create(messages=history, **options)
        (choice,), usage = reply.choices, reply.usage
        calls = [call.id for call in choice.message.tool_calls or ()]
        text, whole = choice.message.content or "", _plain(reply)
        got = Got(text, calls, choice.finish_reason, usage.prompt_tokens, usage.completion_tokens, whole)
        return got, [whole["choices"][0]["message"]]

    def _responses(self, history, options):
        if self.stream:
            with self.sdk.responses.stream(input=history, **options) as stream:
                reply = stream.get_final_response()
        else:
            reply = self.sdk.responses.create(input=history, **options)
        calls = [item.call_id for item in reply.output if item.type == "function_call"]
        usage, whole = reply.usage, _plain(reply)
        return Got(reply.output_text, calls, reply.status, usage.input_tokens, usage.output_tokens, whole), whole[
            "output"
        ]

    def _messages(self, history, options):
        if self.stream:
            with self.sdk.messages.stream(messages=history, max_tokens=200, **options) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.sdk.messages.create(messages=history, max_tokens=200, **options)
        text = "".join(block.text for block in reply.content if block.type == "text")
        calls = [block.id for block in reply.content if block.type == "tool_use"]
        usage, whole = reply.usage, _plain(reply)
        got = Got(text, calls, reply.stop_reason, usage.input_tokens, usage.output_tokens, whole)
        return got, [{"role": "assistant", "content": whole["content"]}]


def _http_client(sdk):
    return sdk.DefaultHttpxClient(verify=NO_TLS, trust_env=False)


def _plain(value):
    if hasattr(value, "model_dump"):
        return _plain(value.model_dump(exclude_none=True, warnings=False))
    if isinstance(value, dict):
        return {name: _plain(child) for name, child in value.items() if name not in _SDK_FIELDS}
    return [_plain(child) for child in value] if isinstance(value, list) else value
