"""context-proxy check --live: sends a few requests through each route, and says what works and what to change."""

import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from context_proxy.cli import tables
from context_proxy.engine.engine import EngineCore
from context_proxy.errors import ProxyError, UsageError
from context_proxy.gateway.gateway import Gateway
from context_proxy.gateway.relay import ClientRequest
from context_proxy.prompt.draft import new_request_id
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.base import EventKind, Reply
from context_proxy.providers import catalog
from context_proxy.providers.routes import Providers, may_use_variable, usual_key
from context_proxy.providers.upstream import ANONYMOUS, Caller, Headers, Target
from context_proxy.settings.schema import Route, Settings, has_summariser
from context_proxy.store import make_store
from context_proxy.telemetry.logs import DegradedMode, RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

# What the checks say to a model.
_GREETING: list[Object] = [{"role": "user", "content": "Say hello, in one short sentence."}]

_TOOL_QUESTION: list[Object] = [{"role": "user", "content": "Use the tool to find the opening time of the library."}]
TOOL_RESULT = "The library opens at 9."
_TOOLS: list[Object] = [
    {
        "type": "function",
        "function": {
            "name": "opening_time",
            "description": "The time at which a place opens.",
            "parameters": {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]},
        },
    }
]

# The long chat is folded at this size, whatever the model's window. It is about twice as long.
_FOLD_TOKENS = 1000
TOWN = "Ballymore"  # only in the system prompt
CODE = "4817"  # only in a message that is folded
MASCOT = "Pimlico"  # only in the summary message, which repeats a folded system message whatever the summariser writes
_MASCOT_QUESTION = "What is the market's mascot called?"

_STALLS = (
    *("bread", "cheese", "honey", "pottery", "candle", "flower", "book", "wool", "soap", "apple", "basket", "toy"),
    *("coffee", "pie", "jam", "seed", "hat", "print", "juice", "nut", "tea", "kite", "lamp", "spice"),
)

_CHAT = ADAPTERS["chat"]
_LONGEST_ERROR = 300

_LONGEST_REPLY = 1000  # tokens, which leaves a reasoning model room to think

_ADVICE = {
    401: "Check the route's api_key, or its provider's key variable.",
    403: "Check that the key may use this model.",
    404: "Check the route's model and api_base, and that the upstream speaks its protocols.",
    405: "Check the route's api_base, and that the upstream speaks its protocols.",
    429: "The key is out of quota, or over its rate limit.",
}

# Round figures above what the checks send, for the cost that is stated beforehand.
_CHAT_REQUESTS = 6
_CHAT_INPUT_TOKENS = 2000
_READING_TOKENS = 3500  # the long chat once more, with instructions: for its summary, and for its index notes
_WRITING_TOKENS = 6000  # of one such job, most of it room for a model that reasons
_SMALL_CALL_TOKENS = 500


class _Verdict(Enum):
    WORKS = "ok"
    DOUBTFUL = "doubtful"  # the provider answered, but the model did not do what was asked
    FAILS = "FAILED"
    NOTE = ""


class _Line(NamedTuple):
    label: str
    verdict: _Verdict
    text: str


class _Answer(NamedTuple):
    reply: Reply
    headers: dict[str, str]

    @property
    def text(self) -> str:
        return "".join(as_text(item.get("content")) for item in self.reply.items)


async def check_live(settings: Settings, name: str | None) -> None:
    """`name` is a route's, or a model name that a glob route serves. Raises UsageError if any check fails."""
    providers = Providers(settings.routes, os.environ)
    targets = _chosen(settings, providers, name)
    print("The checks send real requests. At most they use about:")
    for target in targets:
        print(f"  {target.name}: {_cost(target, settings, providers)}")
    for route in settings.routes:
        if name is None and route.is_glob:
            print(f"  {route.name}: not checked. Name a model that it serves: check --live MODEL")

    failed = []
    for target in targets:
        print(f"\n{target.name}", flush=True)
        async for line in _check(settings, target):
            print(f"  {line.label:<10} {line.verdict.value:<9} {line.text}", flush=True)
            if line.verdict is _Verdict.FAILS:
                failed.append(target.name)
    if failed:
        raise UsageError(f"Checks failed for {', '.join(dict.fromkeys(failed))}.")


def _chosen(settings: Settings, providers: Providers, name: str | None) -> list[Target]:
    names = [name] if name else [route.name for route in settings.routes if not route.is_glob]
    if not names or any(sign in names[0] for sign in "*?["):
        raise UsageError("A route with a glob for its name has no one model to check. Name one: check --live MODEL")
    return [providers.resolve(one) for one in names]


async def _check(settings: Settings, target: Target) -> AsyncIterator[_Line]:
    key = usual_key(target.route, target.traits, os.environ) if target.route.forward_key else None
    if target.route.forward_key and not key:
        source = f"Set {target.traits.key_variable} to one" if target.traits.key_variable else "Give it an api_key"
        if not may_use_variable(target.route, target.traits, os.environ):
            source += f" and {target.traits.base_variables[0]} to its address"
        yield _Line("key", _Verdict.FAILS, f"The route passes on its callers' keys. {source}, to check it.")
        return

    routes = tuple(_as_checked(route) if route.name == target.route.name else route for route in settings.routes)
    settings = settings.model_copy(update={"routes": routes})
    providers = Providers(routes, os.environ)
    caller = Caller(ANONYMOUS, provider_key=key)
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="context-proxy-check-"))
        session = _Session(settings, providers, caller, folder)
        await stack.enter_async_context(session.engine.running())  # which closes `providers` at its end
        target = providers.resolve(target.name)
        window = await providers.windows.of(target, caller)
        checks = _RouteChecks(session, target, window.tokens if window else None)
        if _embeds(target, settings):
            async for line in checks.of_embeddings():
                yield line
            return
        async for line in checks.of_chat():
            yield line
        # A local server knows its window only once it has loaded the model.
        yield _Line("window", _Verdict.NOTE, await providers.windows.describe(target, caller))


def _as_checked(route: Route) -> Route:
    """A short chat must be enough to fold, and a fallback must not answer in the route's place."""
    compression = route.compression.model_copy(update={"max_tokens": _FOLD_TOKENS, "compress_to": 0.5})
    return route.model_copy(update={"compression": compression, "fallbacks": (), "observe": 0})


class _RouteChecks:
    def __init__(self, session: "_Session", target: Target, window: int | None) -> None:
        self._session = session
        self._target = target
        self._limit = {"max_tokens": _reply_limit(window)}
        self._long_answer: _Answer | None = None
        self._learned: dict[str, None] = {}

    async def of_chat(self) -> AsyncIterator[_Line]:
        first = await self._run("plain", self._plain)
        yield first
        if first.verdict is not _Verdict.FAILS:  # or the others would fail for the same reason
            yield await self._run("stream", self._stream)
            yield await self._run("tool call", self._tool_call)
            yield await self._run("summary", self._summary)
            if self._long_answer:
                yield await self._run("recall", self._recall)
                yield await self._run("placement", self._placement)
        await self._session.engine.idle()
        for kind, warning in self._session.findings.take():
            is_learned = kind in (DegradedMode.OVERFLOW, DegradedMode.QUIRK)
            verdict = _Verdict.NOTE if is_learned else _Verdict.FAILS
            yield _Line("learned" if is_learned else "warning", verdict, f"{kind.value}: {warning}")
        for text in self._learned:
            yield _Line("learned", _Verdict.NOTE, text)

    async def of_embeddings(self) -> AsyncIterator[_Line]:
        yield await self._run("embedding", self._embedding)

    async def _run(self, label: str, check: Callable[[], Awaitable[tuple[_Verdict, str]]]) -> _Line:
        started = time.monotonic()
        try:
            verdict, text = await check()
        except _RefusedError as error:
            return _Line(label, _Verdict.FAILS, f"{error} {_ADVICE.get(error.status, '')}".rstrip())
        seconds = time.monotonic() - started
        return _Line(label, verdict, f"{text} ({seconds:.0f} s)" if seconds >= 1 else text)

    async def _plain(self) -> tuple[_Verdict, str]:
        try:
            answer = await self._ask(_GREETING, "plain")
        except _RefusedError as error:
            if "max_completion_tokens" not in str(error):
                raise
            self._limit = {"max_completion_tokens": self._limit["max_tokens"]}
            self._learned["Its clients must send max_completion_tokens, and not max_tokens."] = None
            answer = await self._ask(_GREETING, "plain")
        return _said_something(answer, "It answers.")

    async def _stream(self) -> tuple[_Verdict, str]:
        answer = await self._ask(_GREETING, "stream", stream=True)
        return _said_something(answer, "The stream is whole.")

    async def _tool_call(self) -> tuple[_Verdict, str]:
        try:
            answer = await self._ask(_TOOL_QUESTION, "tool", tools=_TOOLS)
        except _RefusedError as error:
            return _Verdict.FAILS, f"{error} If the model has no tools, leave recall.tool at auto, or set it to never."
        calls = [call for item in answer.reply.items for call in as_objects(item.get("tool_calls"))]
        if not calls:
            return _Verdict.DOUBTFUL, "It takes tools but called none, so it may not use the recall tool either."
        results = [{"role": "tool", "tool_call_id": call.get("id"), "content": TOOL_RESULT} for call in calls]
        await self._ask([*_TOOL_QUESTION, *answer.reply.items, *results], "tool", tools=_TOOLS)
        return _Verdict.WORKS, "It calls a tool and takes the result."

    async def _summary(self) -> tuple[_Verdict, str]:
        self._long_answer = answer = await self._ask(_long_chat(), "long")
        original, forwarded = (int(answer.headers[f"x-context-{side}-tokens"]) for side in ("original", "forwarded"))
        self._note_usage(answer, forwarded)
        if answer.headers["x-context-action"] == "compressed":
            return _Verdict.WORKS, f"A chat of {original:,} tokens was sent as {forwarded:,}."
        advice = "Set summary.route to a quicker or more able model, or raise summary.wait_seconds."
        return _Verdict.FAILS, f"No summary was ready, so a digest stood in for it. {advice}"

    async def _recall(self) -> tuple[_Verdict, str]:
        assert self._long_answer
        said = self._long_answer.text
        if CODE not in said:
            prompt = await self._session.forwarded(self._body(_long_chat()), "long")
            if CODE.encode() not in jsonio.dumps(prompt):
                return _Verdict.DOUBTFUL, "A folded fact was not put back. Raise recall.max_tokens."
            return _Verdict.DOUBTFUL, "A folded fact was in the prompt, but the model did not give it."
        return _Verdict.WORKS, "It answered with a fact that had been folded."

    async def _placement(self) -> tuple[_Verdict, str]:
        """A chat template may skip a system message, and the server says nothing of it."""
        assert self._long_answer
        earlier = self._long_answer.text.lower()
        said = (await self._ask(_long_chat(_MASCOT_QUESTION), "long")).text.lower()
        remedy = "auto" if self._target.route.summary.placement in ("system", "merged") else "user"
        advice = f"Its chat template may skip a system message. Set summary.placement: {remedy}."
        if MASCOT.lower() not in said:
            # A model that gave no other fact either may just be too weak.
            can_answer = CODE in earlier or TOWN.lower() in earlier
            problem = "It did not give a fact that only the summary holds."
            return _Verdict.FAILS if can_answer else _Verdict.DOUBTFUL, f"{problem} {advice}"
        if TOWN.lower() not in earlier and remedy == "auto":
            return _Verdict.DOUBTFUL, f"It reads the summary, but gave no fact from the system prompt. {advice}"
        return _Verdict.WORKS, "It reads the summary beside a system prompt."

    async def _embedding(self) -> tuple[_Verdict, str]:
        rows = as_objects((await self._session.embed({"model": self._target.name, "input": ["Hello."]})).get("data"))
        vector = rows[0].get("embedding") if rows else None
        if not isinstance(vector, list):
            return _Verdict.FAILS, "The reply holds no embedding. Check the route's model."
        return _Verdict.WORKS, f"Its vectors have {len(vector)} dimensions."

    def _note_usage(self, answer: _Answer, forwarded: int) -> None:
        counted = answer.reply.usage.prompt
        if counted:
            self._learned[f"It counts {counted / forwarded:.2f} tokens for each of the proxy's."] = None
        else:
            note = "It reports no usage, so counts cannot be corrected. Leave a margin in context_window."
            self._learned[note] = None

    async def _ask(self, messages: list[Object], conversation: str, **fields: object) -> _Answer:
        answer = await self._session.chat(self._body(messages) | fields, conversation)
        if answer.headers.get("x-context-ignored"):
            self._learned[f"It is not sent these fields: {answer.headers['x-context-ignored']}."] = None
        return answer

    def _body(self, messages: list[Object]) -> Object:
        return {"model": self._target.name, "messages": messages, **self._limit}


def _said_something(answer: _Answer, success: str) -> tuple[_Verdict, str]:
    if answer.text.strip():
        return _Verdict.WORKS, success
    cause = " It was cut off, most likely while it was reasoning." if answer.reply.cut_off else ""
    return _Verdict.DOUBTFUL, f"Its reply has no text.{cause}"


def _reply_limit(window: int | None) -> int:
    return min(_LONGEST_REPLY, window // 8) if window else _LONGEST_REPLY


def _long_chat(question: str = "What is the code for the side gate, and which town are we in?") -> list[Object]:
    messages = [
        {"role": "system", "content": f"You help to plan a market in the town of {TOWN}. Answer briefly."},
        {"role": "user", "content": f"The side gate opens with the code {CODE}."},
        {"role": "assistant", "content": "I have noted that."},
        {"role": "system", "content": f"The market's mascot is called {MASCOT}."},
    ]
    for number, stall in enumerate(_STALLS, start=1):
        asked = (
            f"The people with the {stall} stall want place {number}, two tables and a roof. "
            f"They arrive at {6 + number % 4} and would like some help with unloading. Can we do that?"
        )
        answered = (
            f"Yes. I have given place {number} to the {stall} stall, with two tables and a roof, "
            "and a volunteer will meet them when they arrive."
        )
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return [*messages, {"role": "user", "content": question}]


# What the checks may cost


def _cost(target: Target, settings: Settings, providers: Providers) -> str:
    calls = list(_calls(target, settings, providers))
    tokens = f"{sum(read for _, read, _ in calls):,} tokens in and {sum(written for _, _, written in calls):,} out"
    priced = [(to.profile.prices, read, written) for to, read, written in calls]
    dollars = [prices.input * read + prices.output * written for prices, read, written in priced if prices]
    if len(dollars) < len(calls):
        return f"{tokens}, at a price that is not known"
    return f"{tokens}, or {tables.dollars(sum(dollars))}"


def _calls(target: Target, settings: Settings, providers: Providers) -> Iterator[tuple[Target, int, int]]:
    """Each model that the checks reach, with the tokens that it reads and writes."""
    if _embeds(target, settings):
        yield target, catalog.count("Hello."), 0
        return
    route = target.route
    window = target.profile.named_window
    yield target, _CHAT_INPUT_TOKENS, _CHAT_REQUESTS * _reply_limit(window.tokens if window else None)
    others = (
        (has_summariser(route) and (route.summary.route or target.name), _READING_TOKENS, _WRITING_TOKENS),
        (route.recall.notes_route, _READING_TOKENS, _WRITING_TOKENS),
        (route.recall.embedding_route, _READING_TOKENS, 0),
        (route.recall.query_route, _SMALL_CALL_TOKENS, _SMALL_CALL_TOKENS),
    )
    yield from ((providers.resolve(name), read, written) for name, read, written in others if name)


def _embeds(target: Target, settings: Settings) -> bool:
    facts = catalog.facts(target.litellm_model) or catalog.facts(target.model)
    return bool(facts and facts.embeds) or any(route.recall.embedding_route == target.name for route in settings.routes)


# Sending a request


class _RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        printable = "".join(character if character.isprintable() else " " for character in message[:_LONGEST_ERROR])
        super().__init__(f"{status}: {' '.join(printable.split())}")
        self.status = status


class _Session:
    """A proxy with no server, through which the checks send requests as a client would. They raise _RefusedError."""

    def __init__(self, settings: Settings, providers: Providers, caller: Caller, folder: str) -> None:
        self.findings = _Findings()
        store = make_store(f"sqlite:///{folder}/store.db")
        self.engine = EngineCore(settings, store=store, providers=providers, observer=self.findings)
        self._gateway = Gateway(self.engine, providers, self.findings)
        self._caller = caller

    async def chat(self, body: Object, conversation: str) -> _Answer:
        collector = _Collector()
        with _as_refusal():
            await self._gateway.converse(self._request(body, conversation), collector)
        _raise_for_status(collector)
        reply = _read_stream(body, collector.pieces) if body.get("stream") else _CHAT.reply(_json(collector), None)
        return _Answer(reply, collector.headers)

    async def forwarded(self, body: Object, conversation: str) -> Object:
        """The body that the provider would get."""
        with _as_refusal():
            return (await self._gateway.preview(self._request(body, conversation))).draft.body

    async def embed(self, body: Object) -> Object:
        collector = _Collector()
        with _as_refusal():
            await self._gateway.embed(self._request(body, ""), collector)
        _raise_for_status(collector)
        return _json(collector)

    def _request(self, body: Object, conversation: str) -> ClientRequest:
        caller = self._caller._replace(headers={"x-conversation-id": conversation, "x-context-history": "full"})
        return ClientRequest(caller, _CHAT, jsonio.dumps(body), RequestTrace(new_request_id(), _CHAT.name))


@dataclass(slots=True)
class _Findings:
    """An observer that keeps the warnings, which a running proxy would log."""

    warnings: list[tuple[DegradedMode, str]] = field(default_factory=list)

    def request(self, trace: RequestTrace) -> None:
        pass

    def summarised(self, route: str, input_tokens: int, output_tokens: int, dollars: float) -> None:
        pass

    def degraded(self, kind: DegradedMode, route: str, message: str) -> None:
        self.warnings.append((kind, f"{route}: {message}" if route else message))

    def take(self) -> list[tuple[DegradedMode, str]]:
        taken, self.warnings = list(dict.fromkeys(self.warnings)), []
        return taken


class _Collector:
    """A ResponseWriter."""

    def __init__(self) -> None:
        self.started = False
        self.status = 0
        self.headers: dict[str, str] = {}
        self.pieces: list[bytes] = []

    async def start(self, status: int, headers: Headers, length: int | None) -> None:
        self.started, self.status, self.headers = True, status, dict(headers)

    async def write(self, data: bytes, last: bool) -> None:
        self.pieces.append(data)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ProxyError as error:
        raise _RefusedError(error.status, error.message) from None


def _raise_for_status(collector: _Collector) -> None:
    if collector.status != 200:
        raise _RefusedError(collector.status, _message_of(b"".join(collector.pieces)))


def _json(collector: _Collector) -> Object:
    try:
        return as_object(jsonio.loads(b"".join(collector.pieces)))
    except ValueError:
        raise _RefusedError(200, "The reply is not JSON.") from None


def _read_stream(body: Object, pieces: list[bytes]) -> Reply:
    assembler = _CHAT.assembler(_CHAT.parse(body))
    for event in sse.read(b"".join(pieces)):
        kind, _ = assembler.feed(event)
        if kind is EventKind.ERROR:
            raise _RefusedError(200, f"The stream broke: {_message_of(jsonio.dumps(event.payload()))}")
    if not assembler.finished:
        raise _RefusedError(200, "The reply is not a whole stream of events.")
    return assembler.reply()


def _message_of(error: bytes) -> str:
    try:
        message = as_text(as_object(as_object(jsonio.loads(error)).get("error")).get("message"))
    except ValueError:
        message = ""
    return message or error.decode("utf-8", "replace")
