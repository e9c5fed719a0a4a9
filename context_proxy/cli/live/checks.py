"""The checks of one route. Each says whether it worked, and if not, what to change."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from enum import Enum
from typing import NamedTuple

from context_proxy.cli.live import samples
from context_proxy.cli.live.session import Answer, RefusedError, Session
from context_proxy.providers.upstream import Target
from context_proxy.telemetry.observer import DegradedMode
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_objects

_LONGEST_REPLY = 1000  # tokens, which leaves a reasoning model room to think

_ADVICE = {
    401: "Check the route's api_key, or its provider's key variable.",
    403: "Check that the key may use this model.",
    404: "Check the route's model and api_base, and that the upstream speaks its protocols.",
    405: "Check the route's api_base, and that the upstream speaks its protocols.",
    429: "The key is out of quota, or over its rate limit.",
}


class Verdict(Enum):
    WORKS = "ok"
    DOUBTFUL = "doubtful"  # the provider answered, but the model did not do what was asked
    FAILS = "FAILED"
    NOTE = ""


class Line(NamedTuple):
    label: str
    verdict: Verdict
    text: str


def reply_limit(window: int | None) -> int:
    return min(_LONGEST_REPLY, window // 8) if window else _LONGEST_REPLY


class RouteChecks:
    def __init__(self, session: Session, target: Target, window: int | None) -> None:
        self._session = session
        self._target = target
        self._limit = {"max_tokens": reply_limit(window)}
        self._long_answer: Answer | None = None
        self._learned: dict[str, None] = {}

    async def of_chat(self) -> AsyncIterator[Line]:
        first = await self._run("plain", self._plain)
        yield first
        if first.verdict is not Verdict.FAILS:  # or the others would fail for the same reason
            yield await self._run("stream", self._stream)
            yield await self._run("tool call", self._tool_call)
            yield await self._run("summary", self._summary)
            if self._long_answer:
                yield await self._run("recall", self._recall)
                yield await self._run("placement", self._placement)
        await self._session.engine.idle()
        for kind, warning in self._session.findings.take():
            is_learned = kind in (DegradedMode.OVERFLOW, DegradedMode.QUIRK)
            verdict = Verdict.NOTE if is_learned else Verdict.FAILS
            yield Line("learned" if is_learned else "warning", verdict, f"{kind.value}: {warning}")
        for text in self._learned:
            yield Line("learned", Verdict.NOTE, text)

    async def of_embeddings(self) -> AsyncIterator[Line]:
        yield await self._run("embedding", self._embedding)

    async def _run(self, label: str, check: Callable[[], Awaitable[tuple[Verdict, str]]]) -> Line:
        started = time.monotonic()
        try:
            verdict, text = await check()
        except RefusedError as error:
            return Line(label, Verdict.FAILS, f"{error} {_ADVICE.get(error.status, '')}".rstrip())
        seconds = time.monotonic() - started
        return Line(label, verdict, f"{text} ({seconds:.0f} s)" if seconds >= 1 else text)

    async def _plain(self) -> tuple[Verdict, str]:
        try:
            answer = await self._ask(samples.GREETING, "plain")
        except RefusedError as error:
            if "max_completion_tokens" not in str(error):
                raise
            self._limit = {"max_completion_tokens": self._limit["max_tokens"]}
            self._learned["Its clients must send max_completion_tokens, and not max_tokens."] = None
            answer = await self._ask(samples.GREETING, "plain")
        return _said_something(answer, "It answers.")

    async def _stream(self) -> tuple[Verdict, str]:
        answer = await self._ask(samples.GREETING, "stream", stream=True)
        return _said_something(answer, "The stream is whole.")

    async def _tool_call(self) -> tuple[Verdict, str]:
        try:
            answer = await self._ask(samples.TOOL_QUESTION, "tool", tools=samples.TOOLS)
        except RefusedError as error:
            return Verdict.FAILS, f"{error} If the model has no tools, leave recall.tool at auto, or set it to never."
        calls = [call for item in answer.reply.items for call in as_objects(item.get("tool_calls"))]
        if not calls:
            return Verdict.DOUBTFUL, "It takes tools but called none, so it may not use the recall tool either."
        results = [{"role": "tool", "tool_call_id": call.get("id"), "content": samples.TOOL_RESULT} for call in calls]
        await self._ask([*samples.TOOL_QUESTION, *answer.reply.items, *results], "tool", tools=samples.TOOLS)
        return Verdict.WORKS, "It calls a tool and takes the result."

    async def _summary(self) -> tuple[Verdict, str]:
        self._long_answer = answer = await self._ask(samples.long_chat(), "long")
        original, forwarded = (int(answer.headers[f"x-context-{side}-tokens"]) for side in ("original", "forwarded"))
        self._note_usage(answer, forwarded)
        if answer.headers["x-context-action"] == "compressed":
            return Verdict.WORKS, f"A chat of {original:,} tokens was sent as {forwarded:,}."
        advice = "Set summary.route to a quicker or more able model, or raise summary.wait_seconds."
        return Verdict.FAILS, f"No summary was ready, so a digest stood in for it. {advice}"

    async def _recall(self) -> tuple[Verdict, str]:
        assert self._long_answer
        said = self._long_answer.text
        if samples.CODE not in said:
            prompt = await self._session.forwarded(self._body(samples.long_chat()), "long")
            if samples.CODE.encode() not in jsonio.dumps(prompt):
                return Verdict.DOUBTFUL, "A folded fact was not put back. Raise recall.max_tokens."
            return Verdict.DOUBTFUL, "A folded fact was in the prompt, but the model did not give it."
        return Verdict.WORKS, "It answered with a fact that had been folded."

    async def _placement(self) -> tuple[Verdict, str]:
        """A chat template may skip a system message, and the server says nothing of it."""
        assert self._long_answer
        earlier = self._long_answer.text.lower()
        said = (await self._ask(samples.long_chat(samples.MASCOT_QUESTION), "long")).text.lower()
        remedy = "auto" if self._target.route.summary.placement in ("system", "merged") else "user"
        advice = f"Its chat template may skip a system message. Set summary.placement: {remedy}."
        if samples.MASCOT.lower() not in said:
            # A model that gave no other fact either may just be too weak.
            can_answer = samples.CODE in earlier or samples.TOWN.lower() in earlier
            problem = "It did not give a fact that only the summary holds."
            return Verdict.FAILS if can_answer else Verdict.DOUBTFUL, f"{problem} {advice}"
        if samples.TOWN.lower() not in earlier and remedy == "auto":
            return Verdict.DOUBTFUL, f"It reads the summary, but gave no fact from the system prompt. {advice}"
        return Verdict.WORKS, "It reads the summary beside a system prompt."

    async def _embedding(self) -> tuple[Verdict, str]:
        rows = as_objects((await self._session.embed({"model": self._target.name, "input": ["Hello."]})).get("data"))
        vector = rows[0].get("embedding") if rows else None
        if not isinstance(vector, list):
            return Verdict.FAILS, "The reply holds no embedding. Check the route's model."
        return Verdict.WORKS, f"Its vectors have {len(vector)} dimensions."

    def _note_usage(self, answer: Answer, forwarded: int) -> None:
        counted = answer.reply.usage.prompt
        if counted:
            self._learned[f"It counts {counted / forwarded:.2f} tokens for each of the proxy's."] = None
        else:
            self._learned["It reports no usage, so counts cannot be corrected. Leave a margin in context_window."] = (
                None
            )

    async def _ask(self, messages: list[Object], conversation: str, **fields: object) -> Answer:
        answer = await self._session.chat(self._body(messages) | fields, conversation)
        if answer.headers.get("x-context-ignored"):
            self._learned[f"It is not sent these fields: {answer.headers['x-context-ignored']}."] = None
        return answer

    def _body(self, messages: list[Object]) -> Object:
        return {"model": self._target.name, "messages": messages, **self._limit}


def _said_something(answer: Answer, success: str) -> tuple[Verdict, str]:
    if answer.text.strip():
        return Verdict.WORKS, success
    cause = " It was cut off, most likely while it was reasoning." if answer.reply.cut_off else ""
    return Verdict.DOUBTFUL, f"Its reply has no text.{cause}"
