"""Whether what a person has laid down reaches the model word for word, and how much else is taken for a statement.

For a file with questions, each standing instruction or preference is tested by its question: after the whole chat, and
in a new conversation of the same user. For an agent's runs, every message of the person's is looked for in every later
request. For any file, `--list` prints the sentences that count as statements.
"""

import argparse
import json
from itertools import count
from pathlib import Path

from benchmarks import contenders, datasets, retention
from benchmarks.datasets import Chat
from benchmarks.needs import Tally
from context_proxy.history.message import Message, MessageReader
from context_proxy.protocols import READERS
from context_proxy.statements.find import own_stretches, sentences_of, statements_in
from testbed import replies
from testbed.billing import Books
from testbed.caches import ANTHROPIC
from testbed.prompts import Object
from testbed.prompts import count as count_tokens
from testbed.provider import Provider, Raw
from testbed.replies import Say

KINDS = ("instruction_following", "preference_following")
_TURNS_EACH = 10  # of the earlier conversations that a chat is divided into
_LONGEST_MESSAGE = 200  # tokens


def _laid_down(chat: Chat) -> Chat:
    """The first message of a question's evidence is the statement. Any others are the talk that followed it."""
    questions = [one._replace(evidence=[min(one.evidence)]) for one in chat.questions]
    return chat._replace(questions=questions, days=range(0, len(chat.messages), 2 * _TURNS_EACH))


def _questions(chats: list[Chat], provider: Provider, window: int) -> None:
    rows: dict[str, Object] = {
        "Without statements": {"pin": {"statements_tokens": 0}},
        "With them": {},
        "From earlier conversations, without the profile": {"recall": {"scope": "user", "profile_tokens": 0}},
        "From earlier conversations, with it": {"recall": {"scope": "user"}},
    }
    for name, settings in rows.items():
        with contenders.proxy(provider, {"context_window": window, **settings}) as send:
            outcomes = retention.measure(
                chats, provider, retention.by_day(chats, send) if "recall" in settings else send
            )
        print(f"{name}: " + ", ".join(f"{kind} {sum(met)} of {len(met)}" for kind, met in sorted(outcomes.items())))


def _runs(runs: list[list[Object]], provider: Provider) -> None:
    reader, numbers = MessageReader("messages", READERS["messages"], count_tokens), count()
    route: Object = {
        "name": "chat",
        "model": "anthropic/mock",
        "api_base": provider.url.removesuffix("/v1"),
        "api_key": "",
    }
    route |= {"context_window": 1_000_000}
    for name, pin in ("Without statements", {"statements_tokens": 0}), ("With them", {}):
        kept, books = Tally(), Books(rules=ANTHROPIC)
        with contenders.running(
            [{**route, "pin": pin, "prices": books.prices, "compression": {"max_tokens": "auto"}}]
        ) as url:
            for run in runs:
                headers, written = {"X-Conversation-Id": f"run{next(numbers)}"}, list[str]()
                for message, item in zip(reader.extended((), run), run, strict=True):
                    if item["role"] == "assistant" and message.index:
                        reply: Object = {**replies.whole("messages", Say(), 0), "content": item["content"], "usage": {}}
                        provider.answer = lambda _, reply=reply: Raw(200, reply)  # type: ignore[misc]
                        body = {"model": "chat", "max_tokens": 1000, "messages": run[: message.index]}
                        contenders.post(url, body, headers, path="messages")
                        shown = provider.last.text
                        for text in written:
                            kept.add(text in shown)
                        provider.seen.clear()
                    texts = (text.strip() for _, text in own_stretches(message, reader))
                    written += [text for text in texts if count_tokens(text) <= _LONGEST_MESSAGE]
        print(f"{name}: {kept.met / kept.total:.1%} of the person's messages, over all later requests")


def _count(conversations: list[list[Object]], protocol: str, *, lists: bool) -> None:
    reader = MessageReader(protocol, READERS[protocol], count_tokens)
    messages: list[Message] = [message for items in conversations for message in reader.extended((), items)]
    sentences, found = 0, []
    for message in messages:
        sentences += len(own := sentences_of(message, reader))
        found += [(one.rank.name, reader.text(message)[one.start : one.end]) for one in statements_in(own)]
    print(f"{len(found):,} of the person's {sentences:,} sentences are taken for statements.")
    for rank, text in found if lists else ():
        print(f"  {rank.lower():<9}{text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--window", type=int, default=16_384)
    parser.add_argument("--runs", action="store_true", help="the file holds an agent's runs, as Messages")
    parser.add_argument("--list", action="store_true")
    options = parser.parse_args()
    with Provider() as provider:
        provider.summarise, provider.checks_pairs = contenders.filler, False
        if options.runs:
            runs = [json.loads(line)["messages"] for line in options.file.read_text().splitlines()]
            _count(runs, "messages", lists=options.list)
            _runs(runs, provider)
            return
        chats = datasets.load(options.file, KINDS)
        _count([chat.messages for chat in chats], "chat", lists=options.list)
        if options.file.suffix == ".jsonl":
            _questions(list(map(_laid_down, chats)), provider, options.window)


if __name__ == "__main__":
    main()
