"""Evidence retention: the share of questions for which every evidence message reaches the provider word for word."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count, pairwise
from pathlib import Path

from benchmarks import contenders, datasets, keys, results
from benchmarks.contenders import Send
from benchmarks.datasets import Chat
from testbed.prompts import Object
from testbed.provider import Provider

Outcomes = dict[str, list[bool]]
"""For each kind of question, whether each question's evidence arrived."""
Prepare = Callable[[Provider, Callable[[str], None], Chat], None]
"""Runs before a chat's questions. It is given a function that sends the chat with one more user message."""

KEY_ROWS = {
    "notes": {"notes_route": "key-writer"},
    "query words": {"query_route": "key-writer"},
    "notes and query words": {"notes_route": "key-writer", "query_route": "key-writer"},
}
_QUIET_SECONDS = 1.5
_BY_DAY = "a conversation for each day"


def measure(chats: list[Chat], provider: Provider, send: Send, prepare: Prepare | None = None) -> Outcomes:
    outcomes = defaultdict(list)
    for number, chat in enumerate(chats):
        ask = partial(_ask, send, f"chat-{number}", chat)
        if prepare:
            prepare(provider, ask, chat)
        for question in chat.questions:
            ask(question.text)
            arrived = provider.last.text
            retained = all(chat.messages[index]["content"].strip() in arrived for index in question.evidence)
            outcomes[question.kind].append(retained)
            provider.seen.clear()
    return dict(outcomes)


def by_day(chats: list[Chat], send: Send) -> Send:
    """For `measure`. Each day of a chat becomes a conversation of one user, and each question opens another."""
    days = {f"chat-{number}": list(pairwise([*chat.days, len(chat.messages)])) for number, chat in enumerate(chats)}
    numbers = count()

    def ask(name: str, messages: list[Object]) -> None:
        for start, end in days.pop(name, ()):
            send(f"{name}/{next(numbers)}", messages[start:end])
        send(f"{name}/{next(numbers)}", messages[-1:])

    return ask


def _ask(send: Send, name: str, chat: Chat, text: str) -> None:
    send(name, [*chat.messages, {"role": "user", "content": text}])


def _wait_for_embeddings(provider: Provider, ask: Callable[[str], None], _: Chat) -> None:
    """In a real conversation they are made turn by turn, long before a question needs them."""
    provider.embedded.clear()
    ask("Thanks.")
    deadline = time.monotonic() + 900
    while "Thanks." not in provider.embedded and time.monotonic() < deadline:
        time.sleep(0.2)
    time.sleep(5)  # the last batch has been asked for, and is still being worked out


def prepare_keys(writer: keys.KeyWriter, provider: Provider, ask: Callable[[str], None], chat: Chat) -> None:
    """Scripts the provider, and waits until the proxy has stopped asking for notes.

    The provider works out one reply at a time, so a turn cannot come back while a slow model is writing notes.
    """
    keys.script(provider, writer, chat)
    ask("Thanks.")
    calls = -1
    while calls != len(provider.notes):
        calls = len(provider.notes)
        time.sleep(_QUIET_SECONDS)
        ask("Thanks.")


def _add_row(figures: results.Figures, name: str, outcomes: Outcomes) -> None:
    every = [outcome for of_kind in outcomes.values() for outcome in of_kind]
    by_kind = [f"{kind} {_share(of_kind):.1%} of {len(of_kind)}" for kind, of_kind in sorted(outcomes.items())]
    figures.add(name, _share(every), ", ".join(by_kind))


def _share(outcomes: list[bool]) -> float:
    return sum(outcomes) / len(outcomes)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--window", type=int, required=True)
    parser.add_argument("--embeddings", action="store_true", help="add a run with MiniLM")
    parser.add_argument("--postgres", metavar="URL", help="add a run on this store")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="add runs with notes and query words from this LiteLLM model")
    source.add_argument("--replay", type=Path, metavar="FILE", help="or from this file, on the chats that it covers")
    parser.add_argument("--api-base", metavar="URL", help="where --model is served")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="save the figures, for benchmarks.chart")
    options = parser.parse_args()
    if options.api_base and not options.model:
        parser.error("--api-base needs --model, such as openai/NAME for an OpenAI-compatible server")
    return options


def main() -> None:
    options = _options()
    chats, window = datasets.load(options.file), options.window
    writer: keys.KeyWriter | None = None
    if options.model:
        writer = keys.Model(options.model, options.api_base)
    if options.replay:
        writer = keys.Replay(options.replay)
        chats = list(filter(writer.covers, chats))
        if not chats:
            raise SystemExit(f"{options.replay} covers no chat of {options.file}")

    route = {"context_window": window}
    figures = results.Figures(f"Evidence retention, {options.file.name}, window {window:,}")
    print(f"{len(chats)} chats, {sum(len(chat.questions) for chat in chats)} questions")
    with Provider(window) as provider:
        provider.summarise = contenders.filler
        with contenders.proxy(provider, route) as send:
            _add_row(figures, "context-proxy", measure(chats, provider, send))
        has_days = all(chat.days for chat in chats)
        if has_days:
            with contenders.proxy(provider, {**route, "recall": {"scope": "user"}}) as send:
                _add_row(figures, f"context-proxy, {_BY_DAY}", measure(chats, provider, by_day(chats, send)))
        if options.postgres:
            with contenders.proxy(provider, route, options.postgres) as send:
                _add_row(figures, "context-proxy on PostgreSQL", measure(chats, provider, send))
        if options.embeddings:
            from benchmarks.minilm import MiniLM

            provider.embed = MiniLM()
            with contenders.proxy(provider, {**route, "recall": {"embedding_route": "embedder"}}) as send:
                _add_row(figures, "context-proxy with MiniLM", measure(chats, provider, send, _wait_for_embeddings))
        if writer:
            for name, recall in KEY_ROWS.items():
                with contenders.proxy(provider, {**route, "recall": recall}) as send:
                    outcomes = measure(chats, provider, send, partial(prepare_keys, writer))
                _add_row(figures, f"context-proxy with {name}", outcomes)
        if not options.no_peers:
            # The peers get all of the window but the proxy's reserve for the reply, and are never refused.
            budget, provider.window = window - window // 8, None
            for name, send in contenders.peers(provider, budget, budget - contenders.PEER_SUMMARY_TOKENS).items():
                _add_row(figures, name, measure(chats, provider, send))
    figures.save(options.json)


if __name__ == "__main__":
    main()
