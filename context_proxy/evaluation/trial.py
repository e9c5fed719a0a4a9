"""Asks a route's model the same questions in four arms, through the gateway, on a store that is thrown away.

| Arm        | The model gets                                         |
| proxy      | what the route sends                                   |
| summary    | the same with no recall                                |
| truncation | the latest messages that fit in the route's budget     |
| full       | the whole history, where that fits in the window       |
"""

import asyncio
import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from context_proxy.concurrency.tasks import FIRST_PAUSE
from context_proxy.engine.engine import EngineCore
from context_proxy.errors import ProxyError, UsageError
from context_proxy.evaluation.questions import Chat, Question
from context_proxy.gateway.gateway import Gateway
from context_proxy.gateway.relay import ClientRequest
from context_proxy.history.message import Role, total_tokens
from context_proxy.planning.compression import safe_cuts
from context_proxy.prompt.draft import Draft, new_request_id
from context_proxy.prompt.window import window_room
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.base import Prompt, Reply, Request
from context_proxy.protocols.parts import strings_in
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import ANONYMOUS, Caller, Headers, Target, UpstreamResponse
from context_proxy.settings.schema import Route, Settings
from context_proxy.store import make_store
from context_proxy.telemetry.logs import LogObserver, RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object
from context_proxy.text.plain import clip, without_reasoning

ARMS = ("proxy", "summary", "truncation", "full")
REPLY_TOKENS = 100

_INSTRUCTION = "Answer the last question from the conversation, in a few words."
_AGENT = "context-proxy-evaluate"
_BYPASS = {"x-context-bypass": "true"}
_SUMMARY_SECONDS = 3600  # an answer from a digest would say nothing of the summaries
_HEALING_ROUNDS = 2
_LONGEST_ERROR = 400


class Replies:
    """By a digest of their request. With a file, they outlast the run."""

    def __init__(self, file: Path | None) -> None:
        self.known: dict[str, str] = {}
        self._file = file
        if file is None:
            return
        try:
            file.touch(mode=0o600)  # it will hold what the conversations say
            lines = file.read_bytes().strip().splitlines()
        except OSError as error:
            raise UsageError(f"The cache {file} cannot be opened: {error.strerror}.") from None
        if lines and not lines[0].startswith(b'{"request"'):
            raise UsageError(f"{file} is not a cache of replies. Give --cache another file.")
        for line in lines:
            with suppress(ValueError, KeyError):  # a run that was killed may have left half a line
                entry = json.loads(line)
                self.known[entry["request"]] = entry["reply"]

    def keep(self, request: str, reply: str) -> None:
        self.known[request] = reply
        if self._file:
            with self._file.open("a") as file:
                file.write("\n" + json.dumps({"request": request, "reply": reply}))


class _RecordedProviders(Providers):
    """Asks for no reply that is known, and adds up what the replies have cost."""

    def __init__(self, routes: Sequence[Route], replies: Replies) -> None:
        super().__init__(routes, os.environ)
        self.dollars: float | None = 0.0  # of the known ones too. None once a model has had no price
        self.forwarded: Object = {}  # the latest request that was answered, of those that are not the proxy's own
        self._replies = replies
        self._own_calls = Counter[str]()

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        body = {name: jsonio.expanded(value) for name, value in body.items()}
        spelt = jsonio.dumps([target.litellm_model, protocol, {**body, "model": ""}], sort=True)
        request = hashlib.sha256(spelt).hexdigest()
        is_own = caller.headers.get("user-agent") != _AGENT  # the proxy's own calls never pose as the client
        if is_own:  # it asks again when it has rejected a reply, so each time needs a reply of its own
            self._own_calls[request] += 1
            request += "+" * (self._own_calls[request] - 1)
        if request not in self._replies.known:
            response = await super().send(target, protocol, body, caller)
            if response.status != 200 or response.chunks is not None:
                return response
            self._replies.keep(request, response.body.decode(errors="replace"))
        reply = self._replies.known[request].encode()
        self._charge(target, protocol, reply)
        if not is_own:
            self.forwarded = body
        return UpstreamResponse(200, [("content-type", "application/json")], reply)

    def _charge(self, target: Target, protocol: str, reply: bytes) -> None:
        prices = target.profile.prices
        if prices is None or self.dollars is None:
            self.dollars = None
            return
        with suppress(ValueError):  # whoever reads the reply reports that
            usage = ADAPTERS.get(protocol, ADAPTERS["chat"]).reply(as_object(jsonio.loads(reply)), None).usage
            self.dollars += prices.call(usage.prompt or 0, usage.completion or 0, usage)


class Size(NamedTuple):
    """Of one chat, with its longest question, on the route. The figures are tokens."""

    history: int
    forwarded: int
    folded: int  # messages
    truncated_at: int  # the first message that truncation keeps
    fits_whole: bool


class Answer(NamedTuple):
    text: str
    prompt: str  # all that the model read


class _Response:
    def __init__(self) -> None:
        self.started, self.status, self.body = False, 0, b""

    async def start(self, status: int, headers: Headers, length: int | None) -> None:
        self.started, self.status = True, status

    async def write(self, data: bytes, last: bool) -> None:
        self.body += data


class Trial:
    def __init__(self, settings: Settings, route: str, cache: Path | None) -> None:
        self.providers = Providers(settings.routes, os.environ)  # only to resolve names
        self.target = self.providers.resolve(route)
        self._replies = Replies(cache)
        self._settings = settings
        self.takes_options = True  # a model that reasons refuses a temperature, or spends a small limit on thinking

    @asynccontextmanager
    async def arm(self, name: str) -> AsyncIterator["Arm"]:
        """It starts with an empty store, and with no dollars spent."""
        route = self.target.route
        recall: Object = {"scope": "conversation"}
        if name == "summary":
            recall |= {"max_tokens": 0, "tool": "never", "embedding_route": None, "notes_route": None}
        changes = {
            "history": "full",
            "fallbacks": (),
            "observe": 0,
            "summary": route.summary.model_copy(update={"wait_seconds": _SUMMARY_SECONDS}),
            "recall": route.recall.model_copy(update=recall),
        }
        routes = [route.model_copy(update=changes) if one.name == route.name else one for one in self._settings.routes]
        providers = _RecordedProviders(routes, self._replies)
        with tempfile.TemporaryDirectory(prefix="context-proxy-evaluate-") as folder:
            store, observer = make_store(f"sqlite:///{Path(folder, 'store.db')}"), LogObserver()
            settings = self._settings.model_copy(update={"routes": routes, "retention_days": None})
            engine = EngineCore(settings, store=store, providers=providers, observer=observer)
            async with engine.running():
                yield Arm(name, self, providers, engine, Gateway(engine, providers, observer))


class Arm:
    def __init__(
        self, name: str, trial: Trial, providers: _RecordedProviders, engine: EngineCore, gateway: Gateway
    ) -> None:
        self.providers = providers
        self._name = name
        self._trial = trial
        self._engine = engine
        self._gateway = gateway
        self._begun: set[int] = set()
        self._was_degraded = False  # the latest request

    async def size_of(self, chat: Chat) -> Size:
        """It calls no model."""
        await self._engine.profiles.of(self.providers.resolve(self._trial.target.name), Caller(ANONYMOUS))
        longest = max((question.text for question in chat.questions), key=len, default="Why?")
        request = self._request(chat.protocol, self._body(chat, longest), {})
        draft = (await self._gateway.preview(request)).draft
        fits_whole = draft.original_tokens <= window_room(draft).budget
        forwarded = min(draft.budget, draft.original_tokens)
        return Size(draft.original_tokens, forwarded, draft.checkpoint.cut, _truncated_at(draft), fits_whole)

    async def answer(self, number: int, chat: Chat, size: Size, question: Question) -> Answer:
        """`number` tells the chat from the others."""
        headers, recall = {"x-conversation-id": f"chat{number}"}, self._trial.target.route.recall
        is_first = number not in self._begun
        if self._name == "proxy" and is_first and (recall.embedding_route or recall.notes_route):
            await self._ask(chat.protocol, self._body(chat, "Hello."), headers)  # those are made after a turn
        self._begun.add(number)
        body = self._body(chat, question.text, start=size.truncated_at if self._name == "truncation" else 0)
        text = await self._ask(chat.protocol, body, headers if self._name in ("proxy", "summary") else _BYPASS)
        # After a rejected summary the proxy pauses. Without this, the score would depend on how fast the model answers.
        for round_ in range(_HEALING_ROUNDS if is_first else 0):
            if self._was_degraded:
                await asyncio.sleep(FIRST_PAUSE * 2**round_)
                await self._ask(chat.protocol, body, headers)  # this starts the job, and does not wait for it
                text = await self._ask(chat.protocol, body, headers)
        prompt = "\n".join(strings_in(self.providers.forwarded))
        return Answer(text, prompt)

    async def complete(self, route: str, prompt: str) -> str:
        return await self._ask("chat", {"model": route, "messages": [{"role": "user", "content": prompt}]}, _BYPASS)

    def _body(self, chat: Chat, question: str, start: int = 0) -> Object:
        adapter, request = ADAPTERS[chat.protocol], request_of(chat)
        items = [*request.items[start:], {"role": "user", "content": question}]
        body = adapter.assemble(request, Prompt(request.system_messages, items, _INSTRUCTION, "merged"))
        return {name: value for name, value in body.items() if value is not None} | {"model": self._trial.target.name}

    def _request(self, protocol: str, body: Object, headers: dict[str, str]) -> ClientRequest:
        options = ADAPTERS[protocol].question([], REPLY_TOKENS if self._trial.takes_options else 4096)
        if self._trial.takes_options:
            options["temperature"] = 0
        elif protocol == "chat":
            options = {}
        caller = Caller(ANONYMOUS, {**headers, "user-agent": _AGENT})
        return ClientRequest(
            caller, ADAPTERS[protocol], jsonio.dumps(options | body), RequestTrace(new_request_id(), protocol)
        )

    async def _ask(self, protocol: str, body: Object, headers: dict[str, str]) -> str:
        """Raises UsageError."""
        adapter, response = ADAPTERS[protocol], _Response()
        request = self._request(protocol, body, headers)
        await self._gateway.converse(request, response)
        self._was_degraded = request.trace.action == "degraded"
        await self._engine.idle()
        reply: Reply | None = None
        with suppress(ValueError):
            reply = adapter.reply(as_object(jsonio.loads(response.body)), None) if response.status == 200 else None
        text = without_reasoning("\n".join(adapter.read(item).text() for item in reply.items)).strip() if reply else ""
        if self._trial.takes_options and (response.status == 400 or (reply and reply.cut_off and not text)):
            self._trial.takes_options = False
            return await self._ask(protocol, body, headers)
        if reply is None:
            problem = clip(response.body.decode(errors="replace"), _LONGEST_ERROR)
            raise UsageError(f"The provider of '{body['model']}' answered {response.status}: {problem}")
        return text


def request_of(chat: Chat) -> Request:
    """Raises UsageError."""
    adapter = ADAPTERS[chat.protocol]
    try:
        return adapter.from_export({"messages": chat.messages, adapter.system_field or "system": chat.system})
    except ProxyError as error:
        raise UsageError(f"The conversation {chat.name!r} is not valid: {error.message}") from None


def _truncated_at(draft: Draft) -> int:
    """It keeps whole turns, as most applications do."""
    path, start = draft.path, len(draft.path) - 1
    tokens = draft.fixed_tokens + path[start].tokens
    for cut in safe_cuts(path, 0):
        if path[cut].role is Role.USER or not cut:
            tokens += total_tokens(path[cut:start])
            if tokens > draft.budget:
                break
            start = cut
    return start
