"""Real coding agents on their default models cost less under plain `run` than directly.

Set CLAUDE, CODEX or OPENCODE to the program from npm. Each does one scripted task twice, and the provider bills both
by its own rules, and with that model's discount for a cache read. `-s` shows the bills.
"""

import json
import os
import re

import pytest

from context_proxy.providers import catalog
from testbed import caches
from testbed.billing import PRICES, Books
from testbed.profiles.agents import CLAUDE, GPT
from testbed.provider import Provider
from testbed.replies import Say
from tests.opt_in.test_agents_defaults import TASK, WINDOW, ClaudeCode, Codex, OpenCode
from tests.support.clients import prose

STEPS = 100
CASES = [(ClaudeCode, CLAUDE), (Codex, GPT), (OpenCode, CLAUDE), (OpenCode, GPT)]


def bill(kind, profile, folder, proxy):
    books = Books(rules=caches.ANTHROPIC if profile is CLAUDE else caches.GPT)
    folder.mkdir()
    with Provider(WINDOW, profile) as provider:
        agent, steps = kind(folder, provider), iter(range(STEPS))
        agent.proxy = proxy
        if kind is OpenCode and profile is CLAUDE:
            agent.environment["ANTHROPIC_BASE_URL"] += "/v1"  # as its SDK wants it

        def answer(seen):
            if not seen.body.get("tools") and "additional_tools" not in json.dumps(seen.body):
                return books.bill(seen, Say("A title"))
            model = seen.body["model"]
            listed = (catalog.facts(model) or catalog.facts(catalog.nearest_version(model))).prices
            books.read_price = PRICES["input"] * listed.cache_read / listed.input
            if (step := next(steps, None)) is None:
                return books.bill(seen, Say("That is done."))
            lines = [prose(f"{step}.{line}", 12) for line in range(200 if step % 8 == 3 else 20)]
            (agent.work / f"part{step}.txt").write_text("\n".join(lines))
            return books.bill(seen, Say(prose(step, 40), **agent.read(step, f"part{step}.txt")))

        provider.answer = answer
        provider.summarise = lambda seen: books.bill(
            seen, Say(f"They read {prose(seen.tokens, min(seen.tokens // 20, 200))}.")
        )
        assert "That is done." in agent.ask(TASK)
    assert not [seen for seen in provider.chats if seen.refused]
    return books.dollars, agent.printed


@pytest.mark.parametrize(("kind", "profile"), CASES, ids=[f"{kind.__name__}-{one.name}" for kind, one in CASES])
def test_a_hundred_steps_cost_less_than_directly(kind, profile, tmp_path):
    if kind.variable not in os.environ:
        pytest.skip(f"opt in with {kind.variable}")
    direct, _ = bill(kind, profile, tmp_path / "direct", proxy=None)
    proxied, printed = bill(kind, profile, tmp_path / "behind", proxy=[])
    print(
        f"\n${proxied:.2f} against ${direct:.2f}: {proxied / direct:.0%}.", re.search("context-proxy: .*", printed)[0]
    )
    assert proxied < direct
    assert "degraded" not in printed
