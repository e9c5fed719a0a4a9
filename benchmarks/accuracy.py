"""Answer accuracy of a real model on a seeded sample of LoCoMo's questions, with recall and without."""

import argparse
import random
import re
from pathlib import Path

from benchmarks import contenders, datasets
from testbed.prompts import Object
from testbed.provider import Provider

_SYSTEM = {"role": "system", "content": "Answer the last question from the conversation, in a few words."}
_EMPTY_WORDS = {"a", "an", "the", "and", "of", "to", "in", "on", "for", "with", "her", "his", "their", "is", "at"}


def overlap(reply: str, answer: str) -> float:
    """The share of the reference answer's words that the reply has."""
    given, wanted = (set(re.findall(r"\w+", text.lower())) - _EMPTY_WORDS for text in (reply, answer))
    return len(given & wanted) / max(len(wanted), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", required=True, help="a LiteLLM model string")
    parser.add_argument("--api-base")
    parser.add_argument("--window", type=int, default=4096)
    parser.add_argument("--sample", type=int, default=100)
    parser.add_argument("--filler-summaries", action="store_true", help="for a model too slow or weak to summarise")
    options = parser.parse_args()
    chats = datasets.load(options.file)
    questions = [(number, question) for number, chat in enumerate(chats) for question in chat.questions]
    sample = sorted(random.Random(0).sample(questions, min(options.sample, len(questions))))
    with Provider() as mock:
        mock.summarise = contenders.filler
        summary = {"route": "summariser" if options.filler_summaries else None, "wait_seconds": 3600}
        route = {
            "model": options.model,
            "api_base": options.api_base,
            "context_window": options.window,
            "summary": summary,
        }
        routes: list[Object] = [
            {"name": "with recall", **route},
            {"name": "without recall", **route, "recall": {"max_tokens": 0}},
            {"name": "summariser", "api_base": mock.url, "api_key": ""},
        ]
        with contenders.running(routes) as url:
            for name in ("with recall", "without recall"):
                scores = [overlap(_ask(url, name, number, chats[number], q.text), q.answer) for number, q in sample]
                right = sum(score >= 0.5 for score in scores)
                print(
                    f"{name}: {right} of {len(scores)} right, mean overlap {sum(scores) / len(scores):.1%}", flush=True
                )


def _ask(url: str, route: str, number: int, chat: datasets.Chat, question: str) -> str:
    messages = [_SYSTEM, *chat.messages, {"role": "user", "content": question}]
    body = {"model": route, "messages": messages, "max_tokens": 40, "temperature": 0}
    reply = contenders.post(url, body, {"X-Conversation-Id": f"{route}-{number}"})
    return str(reply["choices"][0]["message"]["content"] or "")


if __name__ == "__main__":
    main()
