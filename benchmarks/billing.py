"""Whether the proxy's usage agrees with a provider's own books, on an agent's run.

The run is sent to each provider twice: directly, and through the proxy. The difference of its two bills is the saving.
"""

import argparse
import json
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

from benchmarks import contenders
from benchmarks.overhead.markdown import table, verdict
from testbed import replies
from testbed.billing import Books
from testbed.prompts import Object, lines_of
from testbed.provider import Provider, Raw
from testbed.replies import Say
from testbed.seen import Seen

PROVIDERS = {
    "Caches": Books(),
    "Caches, and charges for writes": Books(charges_writes=True),
    "Caches nothing": Books(caches=False),
    "Caches, and counts 30% higher": Books(scale=1.3),
}
_MOST_ERROR = 0.05


def _answer(books: Books, seen: Seen, message: Object) -> Raw:
    (line,) = lines_of("chat", {"messages": [message]})
    say = books.bill(seen, Say(), output_tokens=line.tokens)
    usage = replies.whole("chat", say, say.prompt_tokens or 0)["usage"] | {"completion_tokens": line.tokens}
    return Raw(200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage})


def _play(messages: list[Object], provider: Provider, url: str, books: Books) -> None:
    provider.summarise = lambda seen: books.bill(seen, contenders.filler(seen))
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index:
            provider.answer = lambda seen, message=message: _answer(books, seen, message)  # type: ignore[misc]
            contenders.post(url, {"model": "chat", "messages": messages[:index]}, {"X-Conversation-Id": "run"})
            provider.seen.clear()


def _row(name: str, books: Books, messages: list[Object], provider: Provider, limit: int) -> list[str]:
    direct, proxied = replace(books), replace(books)
    _play(messages, provider, provider.url, direct)
    route = {"name": "chat", "api_base": provider.url, "api_key": "", "context_window": 1_000_000}
    with contenders.running([{**route, "compression": {"max_tokens": limit}, "prices": books.prices}]) as url:
        _play(messages, provider, url, proxied)
        time.sleep(1)  # for a summary that the last request has started
        with urllib.request.urlopen(url.removesuffix("/v1") + "/context/usage") as response:
            total = json.load(response)["total"]
    saved = direct.dollars - proxied.dollars
    error = total["saved_usd"] / saved - 1
    return [
        name,
        f"{total['forwarded_tokens']:,} and {proxied.forwarded:,}",
        f"${total['cost_usd']:.2f} and ${proxied.dollars:.2f}",
        f"${total['saved_usd']:.2f} and ${saved:.2f}: {error:+.1%}",
        verdict(total["forwarded_tokens"] == proxied.forwarded and abs(error) <= _MOST_ERROR),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help='{"messages": [...]}')
    parser.add_argument("--max-tokens", type=int, default=32_000)
    options = parser.parse_args()
    messages = json.loads(options.file.read_text())["messages"]
    with Provider() as provider:
        provider.checks_pairs = False  # a real run has calls that were never answered
        rows = [_row(name, books, messages, provider, options.max_tokens) for name, books in PROVIDERS.items()]
    print("Each cell has the proxy's figure, and then the provider's.\n")
    print(table(["Provider", "Forwarded tokens", "Cost", "Saving", "Within 5%"], rows))


if __name__ == "__main__":
    main()
