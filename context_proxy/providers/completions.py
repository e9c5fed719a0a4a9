"""One prompt in and one text out: the calls that the proxy makes to a model on its own account."""

import asyncio
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from context_proxy.errors import ProxyError
from context_proxy.protocols.adapter import ProtocolAdapter, Usage
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers import wire
from context_proxy.providers.refusals import Overflow, read_refusal
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object

_LITELLM_LOADING_SECONDS = 30
_TEXT_REFUSED = (400, 413, 422)


class Completion(NamedTuple):
    text: str
    usage: Usage = Usage()
    cut_off: bool = False
    refused: bool = False


class CompletionError(Exception):
    """The call gave no text. The message never quotes the provider's error, which may quote the prompt."""


class ModelDownError(CompletionError):
    """Other prompts would fail too."""

    def __init__(self, problem: str, *, retry_after: float = 0, timed_out: bool = False) -> None:
        super().__init__(problem)
        self.retry_after = retry_after
        self.timed_out = timed_out


class PromptTooLongError(CompletionError):
    def __init__(self, problem: str, overflow: Overflow) -> None:
        super().__init__(problem)
        self.overflow = overflow


class TextModel(Protocol):
    async def complete(
        self, target: Target, caller: Caller, prompt: str, *, max_tokens: int, seconds: float
    ) -> Completion:
        """Raises CompletionError."""


class ProviderTextModel:
    """Asks a route's provider, in a protocol that needs no bridge if it has one."""

    def __init__(self, providers: Providers) -> None:
        self._providers = providers
        self._limit_fields: LRUCache[str, str] = LRUCache(1024)  # by model, where it is not `max_tokens`

    async def complete(
        self, target: Target, caller: Caller, prompt: str, *, max_tokens: int, seconds: float
    ) -> Completion:
        messages = [{"role": "user", "content": prompt}]
        return await self.complete_chat(target, caller, messages, max_tokens=max_tokens, seconds=seconds)

    async def complete_chat(
        self, target: Target, caller: Caller, messages: list[Object], *, max_tokens: int, seconds: float
    ) -> Completion:
        """Each message has a role and a string. Raises CompletionError."""
        adapter = _adapter_for(target)
        body = adapter.question(messages, max_tokens)
        if target.subject in self._limit_fields:
            body[self._limit_fields[target.subject]] = body.pop("max_tokens")
        response = await self._send(target, caller, adapter.name, body, seconds)
        if response.status == 200:
            return _read_completion(adapter, response.body)

        problem = f"it answered {response.status}"
        refusal = read_refusal(response.status, response.body, jsonio.dumps(body))
        if isinstance(refusal, Overflow):
            raise PromptTooLongError(problem, refusal)
        if adapter.name == "chat" and "max_tokens" in body and _asks_for_the_other_limit_field(response, messages):
            self._limit_fields[target.subject] = "max_completion_tokens"
            return await self.complete_chat(target, caller, messages, max_tokens=max_tokens, seconds=seconds)
        if response.status in _TEXT_REFUSED:
            raise CompletionError(problem)
        raise ModelDownError(problem, retry_after=_retry_after(response))

    async def _send(
        self, target: Target, caller: Caller, protocol: str, body: Object, seconds: float
    ) -> UpstreamResponse:
        if not target.relays(protocol):
            seconds += _LITELLM_LOADING_SECONDS
        caller = wire.for_own_call(caller)
        try:
            async with asyncio.timeout(seconds):
                response = await self._providers.send(target, protocol, body, caller)
        except TimeoutError:
            raise ModelDownError(f"no reply in {seconds:g} seconds", timed_out=True) from None
        except ProxyError as error:
            raise ModelDownError(error.message.rstrip(".")) from None
        if response.close:
            await response.close()
        return response


def _adapter_for(target: Target) -> ProtocolAdapter:
    direct = [protocol for protocol in ("chat", *target.protocols) if target.relays(protocol)]
    return ADAPTERS[direct[0] if direct else "chat"]


def _read_completion(adapter: ProtocolAdapter, body: bytes) -> Completion:
    try:
        reply = adapter.reply(as_object(jsonio.loads(body)), None)
    except ValueError:
        raise ModelDownError("its reply was not JSON") from None
    try:
        text = "\n".join(adapter.read(item).text() for item in reply.items)
    except ValueError as error:
        raise CompletionError(f"its reply was not a message: {error}") from None
    return Completion(text, reply.usage, cut_off=reply.cut_off, refused=reply.refused)


def _asks_for_the_other_limit_field(response: UpstreamResponse, messages: list[Object]) -> bool:
    """OpenAI's reasoning models take only `max_completion_tokens`. An error that quotes the prompt shows nothing."""
    prompt = "".join(message["content"] for message in messages)
    field = "max_completion_tokens"
    mentions = response.body.count(field.encode())
    could_quote_prompt = len(response.body) > len(prompt)
    return mentions > (prompt.count(field) if could_quote_prompt else 0)


def _retry_after(response: UpstreamResponse) -> float:
    try:
        return float(dict(response.headers).get("retry-after", 0))
    except ValueError:
        return 0  # it is a date, which providers do not use
