"""`Engine`, for programs that call the model themselves. docs/library.md is its manual."""

import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol

from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.engine.engine import EngineCore, InvalidReplyError, OpenTurn
from context_proxy.engine.identity import name_and_mode, user_named
from context_proxy.engine.resent_bytes import parse_request
from context_proxy.errors import UsageError, invalid
from context_proxy.history.appends_and_edits import HistoryMode
from context_proxy.prompt.draft import Draft, TurnRequest
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.base import EventKind, Reply
from context_proxy.providers.routes import Providers, load_settings
from context_proxy.providers.upstream import ANONYMOUS, Caller, Origin
from context_proxy.recall_tool.markers import copied_marker
from context_proxy.size_limits import check_name
from context_proxy.store import make_store
from context_proxy.store.users import Writer
from context_proxy.telemetry.logs import LogObserver
from context_proxy.text import jsonio

_OUTPUT_FIELDS = {"chat": "choices", "responses": "output", "messages": "content"}
# The SDKs' helpers add these to a reply. A strict provider would refuse them when the reply is sent back.
_SDK_FIELDS = ("parsed", "parsed_arguments", "parsed_output")
_MESSAGE_PARTS = ("content", "tool_calls", "function")


class SdkObject(Protocol):
    """A reply or message as the OpenAI, Anthropic and LiteLLM SDKs give it."""

    def model_dump(self) -> dict[str, Any]: ...


Document = Mapping[str, Any] | SdkObject


class Turn:
    """One request, prepared. Send `request` to the model, and pass its reply to `commit`."""

    request: dict[str, Any]
    """The body to send, with `model` as it was given. It is the caller's own copy."""
    model: str
    """The route's model, as a LiteLLM model string."""
    conversation: str
    """The conversation's ID, which the engine makes up if none was given and the turn is to be stored."""
    action: str
    """`none`, `compressed` or `degraded`."""
    original_tokens: int
    forwarded_tokens: int
    messages: list[dict[str, Any]]
    """After `commit`, the reply's messages as they belong in the caller's history: joined, and with no look-ups."""

    def __init__(self, turn: OpenTurn, draft: Draft, request: dict[str, Any]) -> None:
        self.model = draft.target.litellm_model
        self.conversation = turn.conversation_name
        self.messages = []
        self._turn = turn
        self._is_over = False
        self._use(draft, request)

    async def look_up(self, reply: Document | Sequence[Document]) -> bool:
        """Answer a reply that calls only the engine's own tools, or that has copied one of its markers into a call.

        If it is True, run none of the reply's calls, and send the new `request`. If not, `commit`.
        """
        read = await self._read(reply)
        with _as_invalid_reply():
            if not await self._turn.look_up(self._draft, read):
                return False
        draft = await self._turn.prepare(self._draft.target, self._draft.profile)
        self._use(draft, await _own_copy(draft, self._turn))
        return True

    async def commit(self, reply: Document | Sequence[Document]) -> None:
        """Store the turn. `reply` is the model's whole response, or the list of all the events of its stream."""
        read = await self._read(reply)
        with _as_invalid_reply():
            if await self._turn.has_marker(self._draft, read):
                raise copied_marker("Do not run it. Pass the reply to `look_up`, and ask the model again.")
            if not await self._turn.is_answer(self._draft, read):
                raise UsageError(
                    "This reply only calls the engine's own tools. Pass it to `look_up`, and ask the model again."
                )
            self._is_over = True
            try:
                joined = await self._turn.commit(self._draft, read)
            except InvalidReplyError:
                self._is_over = False
                raise
        self.messages = jsonio.loads(jsonio.dumps(joined.items))

    def _use(self, draft: Draft, request: dict[str, Any]) -> None:
        self.request = request
        self.action = draft.action
        self.original_tokens = draft.original_tokens
        self.forwarded_tokens = draft.forwarded_tokens
        self._draft = draft

    async def _read(self, reply: Document | Sequence[Document]) -> Reply:
        if self._is_over:
            raise UsageError("A turn is committed once, inside its `async with` block.")
        is_stream = isinstance(reply, list | tuple)
        read = await run_heavy(lambda: self._read_stream(reply)) if is_stream else self._read_response(reply)
        return read._replace(items=_without_sdk_fields(read.items))

    def _read_response(self, response: object) -> Reply:
        resolved = self._turn.resolved
        body = jsonio.as_object(jsonio.loads(_to_json(response, "reply")))
        if not isinstance(body.get(_OUTPUT_FIELDS[resolved.adapter.name]), list):
            raise invalid("reply", f"is not a whole response of the '{resolved.adapter.name}' protocol")
        return resolved.adapter.reply(body, resolved.request)

    def _read_stream(self, events: Any) -> Reply:
        resolved = self._turn.resolved
        assembler = resolved.adapter.assembler(resolved.request)
        for event in events:
            kind, _ = assembler.feed(sse.Event(raw=b"", data=_to_json(event, "reply")))
            if kind is EventKind.ERROR:
                raise invalid("reply", "is a stream that ended in an error")
        if not assembler.finished:
            raise invalid(
                "reply", "is not the events of `create(stream=True)`, or they end before the model had finished"
            )
        return assembler.reply()


class Engine:
    """The proxy's compression, recall and store, inside your own program. Get one from `Engine.open`."""

    def __init__(self, core: EngineCore, providers: Providers) -> None:
        self._core = core
        self._providers = providers

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> AsyncIterator["Engine"]:
        """`settings` is a YAML file or a mapping of the same settings. By default, ./proxy.yaml if it exists."""
        source = settings if settings is None or isinstance(settings, Mapping) else Path(settings)
        loaded = await run_heavy(lambda: load_settings(source))
        providers = Providers(loaded.routes, os.environ, owns_process=False)
        core = EngineCore(loaded, store=make_store(loaded.store), providers=providers, observer=LogObserver())
        async with core.running():
            yield cls(core, providers)

    @asynccontextmanager
    async def turn(
        self,
        body: Mapping[str, Any],
        *,
        conversation: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        space: str | None = None,
        protocol: Literal["chat", "responses", "messages"] = "chat",
        recall_tool: bool = False,
        store: bool = True,
    ) -> AsyncIterator[Turn]:
        """Prepare a request, whose `model` picks the route. A turn that is not committed stores no message.

        With `recall_tool`, the request may offer hidden tools, and the caller must pass each reply to `Turn.look_up`.
        With `store=False`, none of its text is stored, and it must hold its whole history.
        """
        if protocol not in ADAPTERS:
            raise invalid("protocol", f"must be one of {', '.join(ADAPTERS)}")
        for field, name in {"conversation": conversation, "user": user, "tenant": tenant, "space": space}.items():
            if name is not None:
                check_name(field, name)
        writer = Writer(user_named(user), time.monotonic()) if user else None

        # Both bodies pass through JSON, so the caller and its SDK may change theirs while the engine holds its own.
        data = _to_json(body, "body")
        request = await parse_request(data, ADAPTERS[protocol])
        target = self._providers.resolve(request.model)
        name, mode = name_and_mode(conversation, HistoryMode(target.route.history), {}, request.body)
        origin = Origin.of(target, protocol, request.body)
        asked = TurnRequest(
            adapter=ADAPTERS[protocol],
            request=request,
            body_bytes=len(data),
            caller=Caller(tenant or ANONYMOUS, user=writer.user.id if writer else None, origin=origin),
            writer=writer,
            conversation=name,
            mode=mode,
            target=target,
            space=space or "",
            stores=store,
            answers_tool=recall_tool,
        )
        async with self._core.turn(asked) as open_turn:
            draft = await open_turn.prepare(target)
            turn = Turn(open_turn, draft, await _own_copy(draft, open_turn))
            try:
                yield turn
            finally:
                turn._is_over = True


async def _own_copy(draft: Draft, turn: OpenTurn) -> dict[str, Any]:
    body_bytes = turn.resolved.asked.body_bytes
    return jsonio.as_object(await run_sized(lambda: jsonio.loads(jsonio.dumps(draft.body)), parses=body_bytes))


@contextmanager
def _as_invalid_reply() -> Iterator[None]:
    try:
        yield
    except InvalidReplyError as error:
        raise invalid("reply", f"does not hold a valid message: {error}") from None


def _to_json(value: object, field: str) -> bytes:
    try:
        return jsonio.dumps(value, default=_plain)
    except (TypeError, ValueError) as error:
        raise invalid(field, f"cannot be written as JSON: {error}") from None


def _plain(value: object) -> object:
    """What JSON has no form for. An SDK's object is spelt as that SDK would send it, with no unset fields."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {value!r:.60}")


def _without_sdk_fields(value: Any) -> Any:
    """A reply's items as the provider gave them. A tool call's own arguments are not looked into."""
    if isinstance(value, list):
        return [_without_sdk_fields(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    unwanted = (*_SDK_FIELDS, "index") if "function" in value else _SDK_FIELDS
    return {
        name: _without_sdk_fields(child) if name in _MESSAGE_PARTS else child
        for name, child in value.items()
        if name not in unwanted and (child is not None or name == "content")
    }
