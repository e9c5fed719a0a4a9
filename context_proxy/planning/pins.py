"""Which messages should stay word for word when those around them are folded.

This module only lists what is wanted, the most important first. compression.py decides what there is room for.

The task and the exchange follow from the end of the history: see focus.py. Rules and state may lie anywhere in it. So
that a compression need not read the whole history again, each checkpoint lists the folded messages that hold any, and
only those and the newly folded ones are read.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec import Struct

from context_proxy.history import client_wordings
from context_proxy.history import message as voices
from context_proxy.history.message import (
    RESULT_ROLES,
    USER_ROLES,
    Content,
    Effect,
    Kind,
    Message,
    MessageReader,
    Part,
    Path,
    Role,
)
from context_proxy.planning.checkpoint import (
    Checkpoint,
    Form,
    Pin,
    Reason,
)
from context_proxy.planning.focus import Focus, earlier_task, step_around

_MOST_OF_A_KIND = 64  # rules, calls or asides. More would not fit, and each costs a reading at every compression
_MOST_COMPANIONS = 3  # more user messages in a row are a history of their own, such as a group chat's
_PATH_ARGUMENT = re.compile(r':"((?=[^" ]{0,300}[./\\])[^"]{4,300})"')  # among a call's arguments: a path or a URL
_IDENTIFIER = re.compile(r"\b(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{5,64}\b")
# Parts that make a deferred tool known to the model, which forgets it if they go.
_LOADING_PARTS = ("tool_reference", "tool_search_tool_result", "tool_search_output")


class Claim(Enum):
    """On what a pin may draw."""

    ALWAYS = "always"  # the request is refused rather than sent without it
    BUDGET = "budget"  # all the room that there is
    WINDOW = "window"  # all that the window has beside the summary, even past `compression.max_tokens`
    FIRST_SHARE = "first share"  # a quarter of `pin.max_tokens`, ahead of the rest
    ALLOWANCE = "allowance"  # `pin.max_tokens`
    LEFTOVER = "leftover"  # what is left of that. It is no fault if nothing is


class Wanted(NamedTuple):
    """Messages that are pinned together or not at all."""

    claim: Claim
    pins: Mapping[int, Pin]


class Carrier(NamedTuple):
    """A message with effects."""

    effects: tuple[Effect, ...]
    form: Form  # the least of it that has them


class Wishes(NamedTuple):
    wanted: Sequence[Wanted]
    standing: tuple[int, ...]  # the messages that hold the rules and state in force
    system_messages: Sequence[int]  # those that should keep their force once folded, the latest first
    carriers: Mapping[int, Carrier]  # the messages with lasting effects. Which are pinned depends on the cut


class PinSettings(Struct, frozen=True):
    tools: Sequence[str] = client_wordings.STATE_TOOLS
    patterns: Sequence[Callable[[str], object]] = tuple(re.compile(rule).search for rule in client_wordings.RULES)
    enabled: bool = True


def find_wishes(
    history: Path, previous: Checkpoint, focus: Focus, settings: PinSettings, reader: MessageReader
) -> Wishes:
    reason = Reason.ASIDE if focus.latest in focus.asides else Reason.TASK
    wanted = list(_words(history, [focus.latest], Claim.ALWAYS, reason))
    system_messages = _lasting_system_messages(history, previous, settings, reader)
    unread_from = previous.cut if previous.knows_standing else previous.start
    carriers = find_carriers(history, {*previous.pins, *range(unread_from, len(history))}, reader)
    latest_first = sorted({*previous.standing, *range(unread_from, len(history))}, reverse=True)
    loading = list(_loading_steps(history, latest_first, reader))
    if not settings.enabled:
        return Wishes(wanted + loading, standing=(), system_messages=system_messages, carriers=carriers)

    wanted += _words(history, [focus.task], Claim.BUDGET, Reason.TASK)
    wanted += _words(history, [focus.question], Claim.BUDGET, Reason.ASIDE)
    wanted += _words(history, [earlier_task(history, focus, reader, previous.start)], Claim.BUDGET, Reason.TASK)
    if focus.awaits_reply:
        wanted += _exchange(history, focus, Claim.BUDGET)

    rules = list(_rules(history, latest_first, settings, reader))[:_MOST_OF_A_KIND]
    calls = _state_calls(history, latest_first, settings, reader)
    steering, notes = _asides(history, focus, reader)
    wanted += _words(history, steering, Claim.FIRST_SHARE, Reason.ASIDE)
    wanted += rules
    modes = list(_mode(history, latest_first, calls, reader))
    wanted += modes
    wanted += _steps(history, calls, reader)
    wanted += _words(history, steering, Claim.ALLOWANCE, Reason.ASIDE)
    if focus.has_steps and not focus.awaits_reply:
        # A task may be no more than "yes", which means nothing without the reply before it.
        wanted += _exchange(history, focus, Claim.LEFTOVER)
    with_rules = {index for rule in rules for index in rule.pins}
    wanted += _words(history, _companions(history, focus.beside_task, with_rules, reader), Claim.BUDGET, Reason.TASK)
    if focus.awaits_reply and focus.last_reply:
        companions = _companions(history, focus.beside_answered, with_rules, reader)
        wanted += _words(history, companions, Claim.BUDGET, Reason.EXCHANGE)
    wanted += _words(history, focus.beside_task, Claim.LEFTOVER, Reason.TASK)
    wanted += _words(history, notes, Claim.LEFTOVER, Reason.ASIDE)
    wanted += loading

    standing = (
        with_rules | {call.index for call in calls} | {index for step in (*loading, *modes) for index in step.pins}
    )
    return Wishes(wanted, standing=tuple(sorted(standing)), system_messages=system_messages, carriers=carriers)


def _lasting_system_messages(
    history: Path, previous: Checkpoint, settings: PinSettings, reader: MessageReader
) -> list[int]:
    """A client's passing note is not meant to last, whichever role it comes in."""
    new = [message.index for message in history[previous.cut :] if message.role is Role.SYSTEM]
    pinned = [index for index in previous.pins if history[index].role is Role.SYSTEM]
    latest_first = sorted({*previous.summary.carried, *pinned, *new}, reverse=True)
    lasting = (index for index in latest_first if _has_lasting_words(reader.content(history[index])))
    return [index for index in lasting if not _is_about_its_step(history, index, settings, reader)]


def _is_about_its_step(history: Path, index: int, settings: PinSettings, reader: MessageReader) -> bool:
    """Whether it follows tool results, and is an aside in brackets or names what one of their calls was given."""
    earlier = islice(reversed(range(index)), _MOST_OF_A_KIND)
    before = next((at for at in earlier if history[at].role is not Role.SYSTEM), None)
    if before is None or history[before].role not in RESULT_ROLES:
        return False
    text = reader.text(history[index]).strip()
    if any(matches(text) for matches in settings.patterns):
        return False
    replies = (history[at] for at in step_around(history, before) if history[at].role is Role.ASSISTANT)
    calls = [part.text for reply in replies for part in reader.content(reply).parts if part.kind is Kind.CALL]
    paths = (path for call in calls for path in islice(_PATH_ARGUMENT.finditer(call), _MOST_OF_A_KIND))
    return (text.startswith("[") and text.endswith("]")) or any(path[1].replace("\\\\", "\\") in text for path in paths)


def _has_lasting_words(content: Content) -> bool:
    has_words = any(not part.sealed for part in content.significant_parts())
    return has_words and not content.is_passing and not voices.is_known_note(content)


def _words(history: Path, indexes: Iterable[int | None], claim: Claim, reason: Reason) -> Iterator[Wanted]:
    """User messages, each by itself, and so without any tool results that they also hold."""
    for index in indexes:
        if index is not None:
            form = Form.WORDS if history[index].role is Role.MIXED else Form.WHOLE
            yield Wanted(claim, {index: Pin(reason, form)})


def _exchange(history: Path, focus: Focus, claim: Claim) -> Iterator[Wanted]:
    if focus.last_reply:
        yield Wanted(claim, dict.fromkeys(focus.last_reply, Pin(Reason.EXCHANGE)))
        yield from _words(history, [focus.answered], claim, Reason.EXCHANGE)


def _companions(history: Path, beside: Sequence[int], with_rules: set[int], reader: MessageReader) -> list[int]:
    """Of the messages that came with a person's, those that may be the real request, or the document it speaks of."""
    others = (index for index in beside[:_MOST_OF_A_KIND] if index not in with_rules)
    spoken = (index for index in others if not voices.looks_like_note(reader.content(history[index])))
    return list(islice(spoken, _MOST_COMPANIONS))


def _asides(history: Path, focus: Focus, reader: MessageReader) -> tuple[list[int], list[int]]:
    """Those that a person may have written, and the client's notes. Of a text that is repeated, only the latest."""
    steering: list[int] = []
    notes: list[int] = []
    seen = set()
    for index in focus.asides:
        content = reader.content(history[index])
        texts = tuple(voices.own_texts(content).values())
        kind = notes if voices.looks_like_note(content) else steering
        if texts not in seen and len(kind) < _MOST_OF_A_KIND:
            seen.add(texts)
            kind.append(index)
    return steering, notes


def _rules(history: Path, latest_first: list[int], settings: PinSettings, reader: MessageReader) -> Iterator[Wanted]:
    """Each text once, at its latest place. A tool's output is never a rule, whatever it says."""
    seen = set()
    for index in latest_first:
        if history[index].role not in USER_ROLES:
            continue
        simple = reader.simple_text(history[index])
        if simple is not None and not any(matches(simple) for matches in settings.patterns):
            continue  # as most are, and it need not be read
        content = reader.content(history[index])
        places = []
        for place, text in voices.own_texts(content).items():
            if text not in seen and any(matches(text) for matches in settings.patterns):
                seen.add(text)
                places.append(place)
        if len(places) == len(content.significant_parts()) > 0:
            yield Wanted(Claim.ALLOWANCE, {index: Pin(Reason.RULES)})
        elif places:
            yield Wanted(Claim.ALLOWANCE, {index: Pin(Reason.RULES, Form.TEXTS, tuple(places))})


class _StateCall(Struct, frozen=True):
    index: int
    part: Part
    replaces: bool  # it holds its tool's whole state, as a to-do list does


def _state_calls(
    history: Path, latest_first: list[int], settings: PinSettings, reader: MessageReader
) -> list[_StateCall]:
    """The latest call of each to-do tool; then, latest first, each different call of the others, such as a skill.

    Whatever the settings, so is a call whose work goes on in the background, or that brought a subfolder's rules.
    """
    found: dict[tuple[str, str], _StateCall] = {}
    later: list[Message] = []  # than the message in hand
    for index in latest_first:
        later.append(history[index])
        if history[index].role is not Role.ASSISTANT or reader.simple_text(history[index]) is not None:
            continue
        for part in reversed(reader.content(history[index]).parts):
            if part.kind is Kind.CALL and _matches(part.name, settings.tools):
                replaces = _matches(part.name, client_wordings.REPLACING_TOOLS)
                found.setdefault((part.name, "" if replaces else part.text), _StateCall(index, part, replaces))
            elif part.kind is Kind.CALL and (state := _lasting_state(history, index, part, later, reader)):
                found.setdefault(("", state), _StateCall(index, part, replaces=False))

    def rank(call: _StateCall) -> tuple[bool, bool]:
        return not call.replaces, _matches(call.part.name, client_wordings.TODO_ITEM_TOOLS)

    return sorted(found.values(), key=rank)[:_MOST_OF_A_KIND]


def _lasting_state(history: Path, index: int, call: Part, later: list[Message], reader: MessageReader) -> str:
    """What a call has set in force, if anything: work that has not been reported as over, or a file of rules."""
    results = [history[at] for at in step_around(history, index) if history[at].role in RESULT_ROLES]
    is_background = client_wordings.BACKGROUND_CALL.search(f"{call.name} {call.text}")
    if not is_background and not any(b"<system-reminder>" in result.payload for result in results):
        return ""
    contents = map(reader.content, results)
    text = "".join(
        content.text()[speech.start : speech.end]
        for content in contents
        for speech in content.speeches(by_result=True)
        if speech.call_id == call.id
    )
    if not is_background:
        rules = client_wordings.FOLDER_RULES.search(text)
        return rules[1] if rules else ""
    names = [name.encode(errors="replace") for name in (call.id, *_IDENTIFIER.findall(text[:1000])) if len(name) > 3]
    reports = (one.payload for one in later if results and one.index > results[-1].index)
    is_over = any(any(name in one for name in names) and client_wordings.BACKGROUND_END.search(one) for one in reports)
    return "" if is_over else call.id


def _mode(history: Path, latest_first: list[int], calls: list[_StateCall], reader: MessageReader) -> Iterator[Wanted]:
    """The client's latest note of a mode, unless a plan has been put to the person since."""
    ended = max((call.index for call in calls if _matches(call.part.name, client_wordings.PLAN_TOOLS)), default=-1)
    for index in takewhile(lambda index: index > ended, latest_first):
        message = history[index]
        if message.role in USER_ROLES and (b" mode" in message.payload or b" Mode" in message.payload):
            content = reader.content(message)
            texts = voices.own_texts(content).items()
            places = tuple(
                at for at, text in texts if client_wordings.is_note(text) and client_wordings.MODE.search(text[:400])
            )
            if places:
                is_all = len(places) == len(content.significant_parts())
                yield Wanted(
                    Claim.ALLOWANCE, {index: Pin(Reason.STATE) if is_all else Pin(Reason.STATE, Form.TEXTS, places)}
                )
                return


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)


def _steps(history: Path, calls: list[_StateCall], reader: MessageReader) -> Iterator[Wanted]:
    call_ids: dict[range, set[str]] = {}
    loads_text: set[range] = set()
    for call in calls:
        step = step_around(history, call.index)
        call_ids.setdefault(step, set()).add(call.part.id)
        if _matches(call.part.name, client_wordings.SKILL_TOOLS):
            loads_text.add(step)

    for step, wanted_ids in call_ids.items():
        pins = _step_pins(history, step, wanted_ids, Reason.STATE, reader)
        follows = step.stop
        if pins and step in loads_text and follows < len(history) and history[follows].role is Role.USER:
            pins[follows] = Pin(Reason.STATE)  # some clients send a skill's text as a user message after its result
        yield Wanted(Claim.ALLOWANCE, pins)


def _loading_steps(history: Path, latest_first: list[int], reader: MessageReader) -> Iterator[Wanted]:
    """The steps in which a search loaded tools, but for those whose tools were all loaded again later."""
    seen: set[str] = set()
    call_ids: dict[range, set[str]] = {}
    for index in latest_first:
        if not history[index].estimated_tokens or history[index].role in (Role.SYSTEM, Role.USER):
            continue
        answers = ""
        for part in reader.content(history[index]).parts:
            answers = part.id if part.kind is Kind.RESULT else answers
            if part.kind is Kind.MEDIA and part.name in _LOADING_PARTS and part.id not in seen:
                seen.add(part.id)
                call_ids.setdefault(step_around(history, index), set()).add(answers)
    for step, wanted_ids in call_ids.items():
        yield Wanted(Claim.WINDOW, _step_pins(history, step, wanted_ids, Reason.EFFECT, reader))


def _step_pins(history: Path, step: range, call_ids: set[str], reason: Reason, reader: MessageReader) -> dict[int, Pin]:
    """A call cannot be sent without the others of its reply, nor they without results. Those results are stubbed."""
    contents = {index: reader.content(history[index]) for index in step}
    made = {call_id for content in contents.values() for call_id in content.ids(Kind.CALL)}
    answered = {call_id for content in contents.values() for call_id in content.ids(Kind.RESULT)}
    if not made ^ answered <= {""}:  # a tool that the provider runs has no ID
        return {}  # a provider would refuse this step for as long as it was pinned
    pins = {}
    for index, content in contents.items():
        results = {place: part.id for place, part in enumerate(content.significant_parts()) if part.kind is Kind.RESULT}
        spared = tuple(place for place, call_id in results.items() if call_id in call_ids)
        has_others = history[index].role in RESULT_ROLES and len(spared) < len(results)
        pins[index] = Pin(reason, Form.STUBS, spared) if has_others else Pin(reason)
    return pins


def find_carriers(history: Path, indexes: Iterable[int], reader: MessageReader) -> dict[int, Carrier]:
    """By index, the latest first."""
    carriers = {}
    for index in sorted(indexes, reverse=True):
        message = history[index]
        if message.role is not Role.SYSTEM and not message.estimated_tokens:
            continue  # elsewhere, an effect is in an opaque part
        content = reader.content(message)
        if content.effects:
            is_whole = message.role in (Role.SYSTEM, Role.USER) or all(part.sealed for part in content.parts)
            carriers[index] = Carrier(content.effects, Form.WHOLE if is_whole else Form.SEALED)
    return carriers


def in_force(carriers: Mapping[int, Carrier], cut: int) -> list[int]:
    """Of the carriers before the cut, those whose effects add up to the same settings as all of them do.

    Messages after the cut supersede nothing here. The turns before them were made under the old setting, and the client
    may yet take them back.
    """
    kept = []
    settled: set[str] = set()
    reset: tuple[str, ...] = ()
    for index, carrier in carriers.items():
        keys = [effect.key for effect in carrier.effects]
        if index >= cut or all(key in settled or key.startswith(reset) for key in keys):
            continue
        kept.append(index)
        for effect in reversed(carrier.effects):
            settled.add(effect.key)
            if effect.needs:  # the provider refuses a reference that comes before any definition
                settled = {key for key in settled if not f"{key}/".startswith(f"{effect.needs}/")}
            if effect.resets:
                reset += (effect.key,)
    return kept
