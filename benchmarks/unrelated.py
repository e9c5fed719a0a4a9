"""How often a user's memory adds passages to a question that has nothing to do with it."""

import argparse
from itertools import pairwise
from pathlib import Path

from benchmarks import contenders, datasets, results
from context_proxy.recall.quotes import MEMORY_OPENING
from testbed.provider import Provider

# Model-written, as requests that anybody might put to an assistant.
QUESTIONS = """
    What is the capital of France?
    What is 17 times 23?
    Explain how photosynthesis works.
    Write a Python function that sorts a list.
    Translate "good morning" into Spanish.
    How do I boil an egg?
    Who won the World Cup in 2018?
    Hello!
    Thanks, that helps.
    Write a haiku about autumn.
    What is the difference between TCP and UDP?
    How far away is the moon?
    Give me three ideas for a team name.
    Convert 12 miles to kilometres.
    Why is the sky blue?
    Summarise the plot of Hamlet.
    How does a mortgage work?
    What time is it in Tokyo?
    Tell me a joke.
    Is it going to rain today?
    How do vaccines work?
    What does idempotent mean?
    Draft a polite email that declines a meeting.
    List the planets in order.
    How can I undo the last git commit?
    Why does my printer say that it is offline?
    My laptop will not turn on. What should I check?
    Can we use a hash map to make this faster?
    What is the best way to learn a new language?
    How long does it take to fly from London to Sydney?
""".strip().splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="LoCoMo's JSON")
    chats = datasets.load(parser.parse_args().file)
    added = []
    with Provider(4096) as provider:
        provider.summarise = contenders.filler
        with contenders.proxy(provider, {"context_window": 4096, "recall": {"scope": "user"}}) as send:
            for user, chat in enumerate(chats):
                for start, end in pairwise([*chat.days, len(chat.messages)]):
                    send(f"{user}/day-{start}", chat.messages[start:end])
                for number, question in enumerate(QUESTIONS):
                    send(f"{user}/{number}", [{"role": "user", "content": question.strip()}])
                    added.append(MEMORY_OPENING in provider.last.text)
    results.Figures("Unrelated questions").add("that get passages", sum(added) / len(added), f"of {len(added)}")


if __name__ == "__main__":
    main()
