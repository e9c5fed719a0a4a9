"""What makes up a provider's profile, and how the mock reads and answers a request by one. No I/O happens here."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

from testbed import replies
from testbed.profiles import formats
from testbed.profiles.rules import Refusal, Rule
from testbed.prompts import Line, Object
from testbed.replies import Say
from testbed.seen import Seen

USUAL_THINKING = "Let me see."


@dataclass(frozen=True)
class Counting:
    """A tokenizer in outline. It has no vocabulary, so it errs from the proxy's count by a different amount for prose,
    digits and JSON, as another vendor's would."""

    scale: float
    digits: int = 3  # in one token
    per_message: int = 4
    per_image: int = 765
    tool_preamble: int = 0  # the hidden prompt that explains tools to the model

    def text(self, text: str) -> int:
        pieces = re.findall(rf" ?[A-Za-z]{{1,8}}|\d{{1,{self.digits}}}| ?[!-/:-@\[-`{{-~]{{1,3}}|\s+|.", text)
        return math.ceil(len(pieces) * self.scale)

    def line(self, line: Line) -> int:
        framing = self.per_message * (1 + len(line.calls) + len(line.results))
        return framing + self.text(line.text) + self.text(line.arguments) + self.per_image * line.images

    def prompt(self, lines: Sequence[Line], body: Object) -> int:
        tools = body.get("tools") or body.get("toolConfig")
        for_tools = self.tool_preamble + self.text(json.dumps(tools, separators=(",", ":"))) if tools else 0
        return 3 + for_tools + sum(map(self.line, lines))


class Used(NamedTuple):
    prompt: int  # all of it, cached or not
    reply: int
    cached: int  # the start of the prompt that an earlier request had too
    is_marked: bool  # the request asks for caching


@dataclass(frozen=True)
class Profile:
    name: str
    prefix: str  # of its LiteLLM model strings
    model: str
    base_path: str  # the end of the api_base that its users write
    endpoints: Mapping[str, str]  # by a pattern of the method, path and query, in which MODEL stands for the model
    error_body: Callable[[Refusal], Object]
    bad_key: Refusal | None  # with None, it takes no key
    unknown_model: Refusal
    overflow: Mapping[str, Refusal]  # by protocol, or "*". With none, it drops the oldest messages instead.
    rules: tuple[Rule, ...]
    counting: Counting
    usage: Mapping[str, Callable[[Used], Object]]  # by protocol: the fields to add to a reply
    key_headers: Mapping[str, str] = field(default_factory=lambda: {"authorization": "Bearer KEY"})  # as patterns
    extra_settings: Callable[[str], Object] = lambda key: {"api_key": key}
    error_headers: Mapping[str, str] = field(default_factory=dict)
    reply_shares_window: bool = True  # the limit on the reply counts towards an overflow
    call_id: tuple[str, int] = ("call_", 24)  # the prefix, and how many letters and digits follow
    least_cached: int = 1024
    window_field: str = ""  # in its list of models
    reasoning_field: str = ""  # of a chat message
    always_thinks: bool = False
    always_streams_usage: bool = False  # in Chat Completions, with no need of stream_options
    stream_opening: bytes = b""
    ends_stream_empty: bool = False  # in Responses, the last event does not repeat the output
    other_models: str = ""  # a pattern of the names that it serves too, since agents change their defaults
    token: str = ""  # in place of a key, where its form matters

    @property
    def key(self) -> str:
        return self.token or f"key-of-{self.name}"

    def settings(self) -> Object:
        return {"model": f"{self.prefix}/{self.model}", **self.extra_settings(self.key)}

    def endpoint(self, method: str, path: str) -> str | None:
        for pattern, endpoint in self.endpoints.items():
            if re.fullmatch(pattern.replace("MODEL", re.escape(self.model)), f"{method} {unquote(path)}"):
                return endpoint
        return None

    def turn_away(self, endpoint: str | None, headers: Mapping[str, str], body: Object) -> Refusal | None:
        """The refusal of a request that never reaches the model."""
        patterns = {name: pattern.replace("KEY", self.key) for name, pattern in self.key_headers.items()}
        if self.bad_key and not any(re.fullmatch(patterns[name], headers.get(name, "")) for name in patterns):
            return self.bad_key
        if endpoint is None:
            return Refusal("Not Found", status=404)
        model = body.get("model", self.model)
        if endpoint != "embeddings" and model != self.model and not re.fullmatch(self.other_models, model):
            return self.unknown_model._replace(message=self.unknown_model.message.format(body["model"]))
        return None

    def listing(self, endpoint: str, window: int | None) -> Object:
        if endpoint == "running":
            return {"models": [{"name": self.model, "model": self.model, "context_length": window}]}
        if endpoint == "show":  # gives the window that the model was trained for, not the one that it is loaded with
            facts = {"general.architecture": "llama", "llama.context_length": 131072}
            return {"template": "{{ .Tools }}", "model_info": facts, "capabilities": ["completion", "tools"]}
        size = {self.window_field: window} if self.window_field else {}
        if endpoint == "catalogue":
            return {"models": [{"slug": self.model, **size}]}
        return {"object": "list", "data": [{"id": self.model, "object": "model", **size}]}

    def read(self, protocol: str, path: str, headers: dict[str, str], body: Object, window: int | None) -> Seen:
        lines = formats.lines_of(protocol, body)
        seen = Seen(protocol, body, headers, lines, self.counting.prompt(lines, body), path=path)
        if not self.overflow:
            self._truncate(seen, body.get("options", {}).get("num_ctx", window))
        return seen

    def _truncate(self, seen: Seen, window: int | None) -> None:
        """The system messages and the last message stay, and then the prompt itself is cut."""
        while window and seen.tokens > window:
            oldest = next((line for line in seen.lines[:-1] if line.role != "system"), None)
            seen.dropped += 1
            if oldest is None:
                seen.tokens = window
            else:
                seen.lines.remove(oldest)
                seen.tokens -= self.counting.line(oldest)

    def refusal(self, seen: Seen, window: int | None) -> Refusal | None:
        for rule in self.rules:
            if refusal := rule.broken_by(seen):
                return refusal
        total = seen.tokens + (seen.max_tokens if self.reply_shares_window else 0)
        if not self.overflow or not window or total <= window:
            return None
        refusal = self.overflow.get(seen.protocol) or self.overflow["*"]
        figures = {"window": window, "prompt": seen.tokens, "reply": seen.max_tokens, "total": total}
        return refusal._replace(message=refusal.message.format(**figures))

    def reply(self, seen: Seen, say: Say, earlier: Sequence[Seen]) -> Object:
        """Each call gets an ID of this provider's form, made from the one in `say`."""
        prefix, length = self.call_id
        calls = [(prefix + sha256(id_.encode()).hexdigest()[:length], name, given) for id_, name, given in say.calls]
        thinking = say.thinking or (USUAL_THINKING if self.always_thinks else "")
        body = formats.whole(seen.protocol, replace(say, calls=calls, thinking=thinking), self.model)
        if seen.protocol == "chat" and self.reasoning_field != "reasoning_details":
            message = body["choices"][0]["message"]
            if message.pop("reasoning_details", None) and self.reasoning_field:
                message[self.reasoning_field] = thinking

        if say.prompt_tokens and say.cached_tokens is not None:  # a test keeps the books itself
            return body | {"usage": replies.whole(seen.protocol, say, say.prompt_tokens)["usage"]}
        is_marked = bool(re.search(r'"(cache_control|cachePoint)": \{', json.dumps(seen.body)))
        written = self.counting.text(say.text + thinking) + 1
        used = Used(say.prompt_tokens or seen.tokens, written, self._cached(seen, earlier), is_marked)
        return body | self.usage[seen.protocol](used)

    def _cached(self, seen: Seen, earlier: Sequence[Seen]) -> int:
        longest = 0
        for other in earlier:
            if not other.refused:
                same = takewhile(lambda pair: pair[0] == pair[1], zip(seen.lines[:-1], other.lines, strict=False))
                longest = max(longest, len(list(same)))
        tokens = self.counting.prompt(seen.lines[:longest], seen.body) if longest else 0
        return tokens if tokens >= self.least_cached else 0

    def stream(self, seen: Seen, reply: Object) -> tuple[str, Iterator[bytes]]:
        """The content type and the pieces."""
        if seen.protocol == "gemini":
            return formats.SSE, formats.gemini_events(reply)
        if seen.protocol == "converse":
            return formats.AWS_EVENTS, formats.converse_events(reply)
        if seen.protocol == "ollama":
            return formats.NDJSON, formats.ollama_events(reply)
        if seen.protocol == "chat":
            return formats.SSE, self._chat_events(seen, reply)
        if "/invoke" in seen.path:
            return formats.AWS_EVENTS, formats.invoke_events(reply)
        if self.ends_stream_empty:
            *events, _ = replies.events(seen.protocol, reply)
            *_, last = replies.events(seen.protocol, {**reply, "output": []})
            return formats.SSE, iter([*events, last])
        return formats.SSE, replies.events(seen.protocol, reply)

    def _chat_events(self, seen: Seen, reply: Object) -> Iterator[bytes]:
        first, *chunks, last = replies.chat_chunks(reply)
        message = reply["choices"][0]["message"]
        if isinstance(message.get(self.reasoning_field), str):
            first["choices"][0]["delta"][self.reasoning_field] = message[self.reasoning_field]
        ending = [last]
        if not self.always_streams_usage:
            usage = last.pop("usage")
            if (seen.body.get("stream_options") or {}).get("include_usage"):
                ending.append({**last, "choices": [], "usage": usage})

        if self.stream_opening:
            yield self.stream_opening
        for chunk in (first, *chunks, *ending):
            yield f"data: {json.dumps({**chunk, 'model': self.model})}\n\n".encode()
        yield b"data: [DONE]\n\n"
