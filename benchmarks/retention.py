"""Evidence retention: the share of questions for which every evidence message reaches the provider word for word."""

import argparse
import time
from pathlib import Path

from benchmarks import contenders, datasets, results
from benchmarks.contenders import Send
from testbed.provider import Provider


def measure(chats: list[datasets.Chat], provider: Provider, send: Send, embeds: bool = False) -> float:
    retained = 0
    for number, chat in enumerate(chats):
        if embeds:
            _wait_for_embeddings(provider, send, number, chat)
        for question in chat.questions:
            send(f"chat-{number}", [*chat.messages, {"role": "user", "content": question.text}])
            arrived = provider.last.text
            retained += all(chat.messages[index]["content"].strip() in arrived for index in question.evidence)
            provider.seen.clear()
    return retained / sum(len(chat.questions) for chat in chats)


def _wait_for_embeddings(provider: Provider, send: Send, number: int, chat: datasets.Chat) -> None:
    """In a real conversation they are made turn by turn, long before a question needs them."""
    provider.embedded.clear()
    send(f"chat-{number}", [*chat.messages, {"role": "user", "content": "Thanks."}])
    deadline = time.monotonic() + 900
    while "Thanks." not in provider.embedded and time.monotonic() < deadline:
        time.sleep(0.2)
    time.sleep(5)  # the last batch has been asked for, and is still being worked out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--window", type=int, required=True)
    parser.add_argument("--embeddings", action="store_true", help="add a run with MiniLM")
    parser.add_argument("--postgres", metavar="URL", help="add a run on this store")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="save the figures, for benchmarks.chart")
    options = parser.parse_args()
    chats, window = datasets.load(options.file), options.window
    route = {"context_window": window}
    figures = results.Figures(f"Evidence retention, {options.file.name}, window {window:,}")
    print(f"{len(chats)} chats, {sum(len(chat.questions) for chat in chats)} questions")
    with Provider(window) as provider:
        provider.summarise = contenders.filler
        with contenders.proxy(provider, route) as send:
            figures.add("context-proxy", measure(chats, provider, send))
        if options.postgres:
            with contenders.proxy(provider, route, options.postgres) as send:
                figures.add("context-proxy on PostgreSQL", measure(chats, provider, send))
        if options.embeddings:
            from benchmarks.minilm import MiniLM

            provider.embed = MiniLM()
            with contenders.proxy(provider, {**route, "recall": {"embedding_route": "embedder"}}) as send:
                figures.add("context-proxy with MiniLM", measure(chats, provider, send, embeds=True))
        if not options.no_peers:
            # The peers get all of the window but the proxy's reserve for the reply, and are never refused.
            budget, provider.window = window - window // 8, None
            for name, send in contenders.peers(provider, budget, budget - contenders.PEER_SUMMARY_TOKENS).items():
                figures.add(name, measure(chats, provider, send))
    figures.save(options.json)


if __name__ == "__main__":
    main()
