"""Tools on demand: where a client's definitions pass `tools.max_tokens`, the model gets some, and a way to the others.

The step `choose_tools` decides which functions are *loaded*, and offers the hidden tool that loads more. `load` answers
that tool, and a call of a function that the model has only guessed at. The rounds themselves are the recall tool's.

Tools come first in a prompt, so any change to them empties the provider's cache. A set is therefore carried on until
the model or a new question needs a function that it lacks. Then those that were wanted longest ago give way.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.exchange import LOADER_NAME, Lookup, decode_exchange
from context_proxy.history.message import CountTokens, Part, Path, Role, tool_tokens
from context_proxy.history.tree import UNDECODABLE
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import TOOLS, Need, ToolSet
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.window import limits_for, window_room
from context_proxy.protocols.functions import Function, defers_any, functions_in, named_in, problem_with, with_only
from context_proxy.protocols.hidden_tool import Tool
from context_proxy.protocols.parts import arguments_of
from context_proxy.providers.refusals import Quirk
from context_proxy.recall.search import RecallQuery, Texts
from context_proxy.recall.words import matching_words
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text
from context_proxy.text.plain import clip

_DESCRIPTION = (
    "Load more tools. The definitions of {others} tools are left out of this prompt. If no defined tool fits, call "
    "this first, with the names of the tools that you need or with what you want to do. Then call one that it loaded."
)
_PARAMETERS: Object = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "Names of tools, or a few words on what is to be done."}},
    "required": ["query"],
}
_USAGE = f'Call {LOADER_NAME} with a JSON object, such as {{"query": "send an email"}}.'
_MISS = "No tool matches. Try other words, or a name from the list."
_MISFIT = "That call was not run, since its arguments do not fit the tool's definition: {problem}."
_LOADER_TOKENS = 170  # without its list of names

_MOST_LOADED = 100  # OpenAI refuses more than 128 tools
_LARGEST_LISTING = 4000  # tokens
_FOR_EACH_QUERY = 5  # functions that are loaded for a look-up, or ahead of all others for a question
_CLEAR_MATCH = 0.35  # of a new question, as `Ranking.match` gives it. With less, it does not change the set
_LONGEST_QUERY = 2000  # characters
_LONGEST_PROBLEM = 200
_LONGEST_SEARCHED = 4000  # characters of a definition
_BYTES_PER_TOKEN = 20  # of memory: the texts, and the index of their words
_VECTOR_BYTES = 8000

_NAME = re.compile(r"[\w.-]*\w")
_CALLED_NAME = re.compile(rb'"name":"([^"\\]{1,128})"')

_Wanted = tuple[str, Need]


class Toolbox:
    """What is known of one list of tools. Requests with the same list share it."""

    def __init__(self, tools: Any, count: CountTokens) -> None:
        functions, overhead = list(functions_in(tools)), tool_tokens([], count)
        self.tokens: dict[str, int] = {}  # by name, in the client's order. Functions of one name go together
        self.schemas: dict[str, Any] = {}
        texts: dict[str, str] = {}
        for function in functions:
            name = function.name
            # A call from memory would lack its namespace, so no arguments fit there.
            self.schemas[name] = False if function.namespace or name in texts else function.schema
            self.tokens[name] = self.tokens.get(name, 0) + tool_tokens([function.definition], count) - overhead + 1
            texts[name] = f"{texts.get(name, '')} {_searched_text(function)}"[:_LONGEST_SEARCHED]
        self.names = list(texts)
        self.texts = Texts(list(texts.values()))
        self.name_tokens = {name: count(f" {name},") * 6 // 5 + 1 for name in self.names}
        self.all_tokens = tool_tokens(tools, count)
        self.others = with_only((), tools)  # the tools that are no functions
        self.other_tokens = tool_tokens(self.others, count)
        self.is_deferred = defers_any(tools)
        self.memory_bytes = _BYTES_PER_TOKEN * self.all_tokens + _VECTOR_BYTES * len(self.names)

    def tokens_of(self, loaded: Iterable[_Wanted]) -> int:
        return sum(self.tokens[name] for name, _ in loaded)

    def named_in(self, text: str) -> list[str]:
        return [word for word in dict.fromkeys(_NAME.findall(text)) if word in self.tokens]

    def is_meant(self, place: int, query: RecallQuery) -> bool:
        """Among hundreds of descriptions, one has the only word of "Try again". It takes two, or one of the name."""
        shared = (matching_words(query.question, text) for text in (self.names[place], self.texts.texts[place]))
        return len(query.keywords.words) > 1 and sum(map(len, shared)) > 1

    def called_in(self, messages: Path) -> list[str]:
        """The latest first. A message's JSON is searched and not parsed, which at worst loads a function too many."""
        replies = (message.payload for message in reversed(messages) if message.role is Role.ASSISTANT)
        names = dict.fromkeys(name for payload in replies for name in _CALLED_NAME.findall(payload))
        return [name for name in (one.decode(errors="replace") for one in names) if name in self.tokens]


def _searched_text(function: Function) -> str:
    """The name counts twice, since it says most in the fewest words."""
    parameters = as_object(as_object(function.schema).get("properties"))
    described = (f"{name} {as_text(as_object(one).get('description'))}" for name, one in parameters.items())
    return " ".join([function.name, function.name, function.namespace, function.description, *described])


async def choose_tools(draft: Draft) -> None:
    turn, body = draft.turn, draft.turn.request.body
    if not draft.tool_tokens or draft.tool_tokens <= _limit(draft):
        return
    # The proxy's own compaction sends no tools, so they must not crowd its history out.
    if not (turn.asked.answers_tool or draft.folds_all) or Quirk.NO_TOOLS in draft.profile.quirks:
        return
    box, hidden = await _toolbox(draft), turn.adapter.hidden_tools()
    if box.all_tokens <= _limit(draft) or box.is_deferred or not box.names:
        return
    if LOADER_NAME in box.tokens or not hidden.can_offer(LOADER_NAME, {**body, "tools": box.others}):
        return

    chosen = await _choose(draft, box)
    names = {name for name, _ in chosen.loaded}
    draft.loaded_tools = with_only(names, body["tools"])
    definition = hidden.definition(Tool(LOADER_NAME, _describe(box, names, chosen.listing_tokens), _PARAMETERS))
    # A client marks its last tool for the provider's cache, and that one is most likely left out.
    if (last := as_objects(body["tools"][-1:])) and "cache_control" in last[0] and last[0] not in draft.loaded_tools:
        definition["cache_control"] = last[0]["cache_control"]
    draft.offered[ToolSet] = definition
    draft.unloaded_schemas = {name: schema for name, schema in box.schemas.items() if name not in names}
    draft.unloaded_tokens = max(box.all_tokens - box.other_tokens - box.tokens_of(chosen.loaded), 0)
    draft.fixed_tokens -= draft.unloaded_tokens
    draft.tool_tokens -= draft.unloaded_tokens
    draft.insert(replace(chosen, tokens=chosen.tokens or tool_tokens(definition, turn.reader.count)), TOOLS)
    draft.limits = limits_for(draft, draft.previous)
    draft.budget = draft.limits.tokens + draft.fixed_tokens + draft.checkpoint.tokens_set_aside()


def _limit(draft: Draft) -> int:
    return draft.target.route.tools.max_tokens or window_room(draft).budget // 2


def _room(draft: Draft, box: Toolbox) -> int:
    """For the functions and the tool that loads them. Long instructions, or a long question, leave less."""
    asked = [draft.path[index].tokens for index in (draft.focus.latest,) if index is not None]
    beside = window_room(draft).budget - (draft.fixed_tokens - draft.tool_tokens)
    for_history = max(beside // 3, min(sum(asked) + beside // 8, beside * 7 // 8))
    return min(_limit(draft), beside - for_history) - box.other_tokens - _LOADER_TOKENS


async def _toolbox(draft: Draft) -> Toolbox:
    turn, boxes = draft.turn, draft.services.toolboxes
    box: Toolbox | None = boxes.get(draft.tools_key)
    if box is None:
        tools = turn.request.body.get("tools")
        box = await run_sized(lambda: Toolbox(tools, turn.reader.count), analyses=turn.asked.body_bytes)
        box = boxes.get(draft.tools_key) or box  # another request may have made one meanwhile
    boxes.keep(draft.tools_key, box)
    return box


async def _choose(draft: Draft, box: Toolbox) -> ToolSet:
    """The last request's set if it still serves, and otherwise one whose `tokens` are still to be counted."""
    before, room = draft.before_fold.tool_set, _room(draft, box)
    known = draft.before_fold.length if before else 0
    had = [(name, need) for name, need in (before.loaded if before else ()) if name in box.tokens]
    new = draft.path[known:]
    called = await run_sized(lambda: box.called_in(new), scans=new)
    forced = _forced(draft, box)
    urgent = [*forced, *(one for one in _asked_for(*_lookups(draft)) if one[0] in box.tokens)]

    matched: list[_Wanted] = []
    question = draft.focus.question
    if question is not None and question >= known:
        query = replace(draft.recall_query(draft.checkpoint), question_index=question, task_index=draft.focus.task)
        query = replace(query, may_call_models=not draft.turn.asked.dry_run)
        places, match = await draft.services.recall.retriever.rank_texts(query, box.texts)
        # A name that is a plain word may be no more than that.
        named = [name for name in box.named_in(query.question) if not (name.isalpha() and name[1:].islower())]
        if not before or named or (match >= _CLEAR_MATCH and box.is_meant(places[0], query)):
            matched = [(name, Need.MATCHED) for name in [*named, *(box.names[place] for place in places)]]

    needed = {*called, *(name for name, _ in [*urgent, *matched[:1]])}
    if before and len(had) == len(before.loaded) and before.total == len(box.names):
        # A provider's count moves the room a little from one request to the next.
        if needed.issubset(dict(had)) and box.tokens_of(had) + before.listing_tokens <= max(room * 9 // 8, 0):
            return before
        called = await run_sized(lambda: box.called_in(draft.path), scans=draft.path)
    in_use = [(name, Need.CALLED) for name in called]
    instructions = "\n".join(draft.turn.adapter.read(item).text() for item in draft.turn.system_messages)
    wanted = [
        *urgent,
        *in_use[:_FOR_EACH_QUERY],
        *matched[:_FOR_EACH_QUERY],
        *(one for one in had if one[1] <= Need.ASKED),
        *in_use,
        *(one for one in had if one[1] is Need.SUGGESTED),
        *((name, Need.NAMED) for name in box.named_in(instructions)),
        *matched,
        *had,
    ]
    if not wanted and draft.turn.adapter.hidden_tools().forces_a_call(draft.turn.request.body):
        wanted = [(box.names[0], Need.FORCED)]  # once its look-ups are used up, the model still has to call one
    listing = _listing_tokens(box, room)
    loaded = _fitting(wanted, box, room - listing, always=dict(forced))
    if before and dict(loaded).keys() == dict(before.loaded).keys() and before.total == len(box.names):
        return before  # what is needed has no room
    return ToolSet(loaded, len(box.names), listing)


def _forced(draft: Draft, box: Toolbox) -> list[_Wanted]:
    return [(name, Need.FORCED) for name in named_in(draft.turn.request.body.get("tool_choice")) if name in box.tokens]


def _listing_tokens(box: Toolbox, room: int) -> int:
    return max(min(room // 4, _LARGEST_LISTING, sum(box.name_tokens.values())), 0)


def _fitting(wanted: Iterable[_Wanted], box: Toolbox, room: int, always: Container[str] = ()) -> tuple[_Wanted, ...]:
    """The first of them that there is room for, each with its firmest reason."""
    loaded: dict[str, Need] = {}
    for name, need in wanted:
        if name in loaded:
            loaded[name] = min(need, loaded[name])
        elif name in always or (box.tokens[name] <= room and len(loaded) < _MOST_LOADED):
            loaded[name], room = need, room - box.tokens[name]
    return tuple(loaded.items())


def _lookups(draft: Draft) -> Iterator[Sequence[Lookup]]:
    """Those of each round whose results the model has yet to act on, the latest first."""
    if draft.rounds:
        yield from (one.lookups for one in reversed(draft.rounds.rounds))
    elif (before := draft.previous_request) and before.exchange and before.length < len(draft.path):
        with suppress(*UNDECODABLE):  # the replay reports that
            yield decode_exchange(before.exchange).rounds[-1].lookups  # they came beside calls of the client's


def _asked_for(latest: Sequence[Lookup] = (), *earlier: Sequence[Lookup]) -> list[_Wanted]:
    """What the latest round was promised comes first, and then what earlier ones asked for."""
    wanted: list[_Wanted] = []
    for lookup in latest:
        wanted += [
            *((name, Need.ASKED) for name in lookup.loads),
            *((name, Need.SUGGESTED) for name in lookup.suggests),
        ]
    return wanted + [(name, Need.ASKED) for one in earlier for lookup in one for name in lookup.loads]


def _describe(box: Toolbox, loaded: Container[str], listing_tokens: int) -> str:
    others = [name for name in box.names if name not in loaded]
    sizes = accumulate(map(box.name_tokens.__getitem__, others))
    listed = len(list(takewhile(listing_tokens.__ge__, sizes)))
    description = _DESCRIPTION.format(others=len(others))
    if not listed:
        return description
    return f"{description}\n{'They are' if listed == len(others) else 'Some of them'}: {', '.join(others[:listed])}"


async def load(call: Part, draft: Draft, earlier: Sequence[Lookup]) -> Lookup:
    """Answer a call of the loading tool, or one that did not fit its function. `earlier` are of the same reply."""

    def answer(text: str, outcome: str, loads: Sequence[str] = (), suggests: Sequence[str] = ()) -> Lookup:
        return Lookup(call.id, call.text, text, outcome, tool=call.name, loads=(*loads,), suggests=(*suggests,))

    if not draft.checkpoint.tool_set:
        return answer("All the tools are defined already.", "miss")
    box = await _toolbox(draft)
    problem, asked, further = "", [call.name], list[str]()
    if call.name != LOADER_NAME:
        found = problem_with(call.text, box.schemas[call.name]) or ""
        problem = _MISFIT.format(problem=clip(found, _LONGEST_PROBLEM)) + " "
    elif query := _query_of(call):
        asked, further = await _found(query, draft, box)
    else:
        return answer(f"A query is needed. {_USAGE}", "error")
    if not asked:
        return answer(_MISS, "miss")

    forced = _forced(draft, box)
    wanted = [*forced, *_asked_for(earlier), *((name, Need.ASKED) for name in [*asked, *further])]
    room = _room(draft, box)
    fits = dict(_fitting(wanted, box, room - _listing_tokens(box, room), always=dict(forced)))
    loads, suggests = [name for name in asked if name in fits], [name for name in further if name in fits]
    text = f"Now defined, and ready to be called: {', '.join([*loads, *suggests])}." if loads or suggests else ""
    if refused := [name for name in asked if name not in fits]:
        text += f" There is no room for {', '.join(refused[:_FOR_EACH_QUERY])}."
    return answer(problem + text.strip(), "found" if loads and not problem else "error", loads, suggests)


def _query_of(call: Part) -> str:
    """A model may give a list of names, or call the argument something else."""
    arguments = arguments_of(call)
    given = arguments.get("query", arguments) if isinstance(arguments, dict) else arguments
    values = given.values() if isinstance(given, dict) else [given]
    texts = (one if isinstance(one, str) else jsonio.dumps(one).decode() for one in values if one)
    return " ".join(texts)[:_LONGEST_QUERY].strip()


async def _found(query: str, draft: Draft, box: Toolbox) -> tuple[list[str], list[str]]:
    """The functions that are surely meant, and further matches. A query that is asked again gets the next ones."""
    named = box.named_in(query)
    if named and len(named) == len(set(_NAME.findall(query))):
        return named, []
    searched = replace(draft.recall_query(draft.checkpoint), question_index=len(draft.path), text=query)
    places, _ = await draft.services.recall.retriever.rank_texts(searched, box.texts)
    hits = [box.names[place] for place in places]
    loaded = dict(draft.checkpoint.tool_set.loaded) if draft.checkpoint.tool_set else {}
    rounds = draft.rounds.rounds if draft.rounds else ()
    given = {name for one in rounds for lookup in one.lookups for name in (*lookup.loads, *lookup.suggests)}
    if given.issuperset(hits[:_FOR_EACH_QUERY]):
        hits = [name for name in hits if name not in given and name not in loaded]
    asked = list(dict.fromkeys([*hits[:1], *named]))
    return asked, [name for name in hits[:_FOR_EACH_QUERY] if name not in asked]
