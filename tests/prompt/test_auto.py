"""`max_tokens: auto`, against the books of a provider that gets each request through the proxy and directly."""

import random
from dataclasses import replace

import pytest

from context_proxy.providers import catalog
from testbed.billing import Books
from testbed.caches import ANTHROPIC, GPT
from testbed.replies import Say
from tests.support.clients import MARKER, Client, assistant, call, prose, result, system, turns, user
from tests.support.rig import http_client

AUTO = {"max_tokens": "auto"}
MARK = {"type": "ephemeral"}
OPENING = [system(prose("rules", 1500)), user("Audit the parts list.")]
PROVIDERS = {
    "claude": ("messages", "openai/claude-sonnet-4-6", Books(rules=ANTHROPIC), {"cache_control": MARK}),
    "claude for an hour": (
        "messages",
        "openai/claude-sonnet-4-6",
        Books(rules=ANTHROPIC, read_price=0.15, scale=1.2),
        {"cache_control": MARK | {"ttl": "1h"}},
    ),
    "claude with no marks": ("messages", "openai/claude-sonnet-4-6", Books(rules=ANTHROPIC), {}),
    "gpt at breakpoints": ("responses", "openai/gpt-5.6", Books(rules=GPT), {}),
    "any prefix": ("chat", "openai/mock", Books(scale=1.1), {}),
    "no cache": ("chat", "openai/mock", Books(caches=False), {}),
}


def tools_for(protocol, words=2000):
    tool = {"name": "look", "description": prose("tool", words)}
    if protocol == "messages":
        return [tool | {"input_schema": {"type": "object"}}]
    tool["parameters"] = {"type": "object"}
    return [{"type": "function", **({"function": tool} if protocol == "chat" else tool)}]


class Trial:
    """One conversation, with the same clock for the proxy and for both books."""

    def __init__(self, start, provider, kind="claude", is_agent=True, **route):
        self.protocol, model, books, self.fields = PROVIDERS[kind]
        self.direct, self.proxied, self.provider, self.now = replace(books), replace(books), provider, 1e9
        if is_agent:
            self.fields = self.fields | {"tools": tools_for(self.protocol)}
        settings = {"model": model, "context_window": 1_000_000, "compression": AUTO, "prices": books.prices} | route
        self.rig = start(clock=lambda: self.now, **settings)
        self.history, self.is_agent = list(OPENING), is_agent
        provider.window = None
        provider.summarise = lambda seen: self.proxied.bill(seen, Say(f"They checked {prose(seen.tokens, 120)}."))

    def step(self, words=900, pause=5):
        """Whether the provider got the same body both ways."""
        self.now += pause
        self.direct.now = self.proxied.now = self.now
        name = f"c{len(self.history)}"
        say = Say(prose(name, 200), [(name, "look", {"at": "it"})]) if self.is_agent else Say(prose(name, words // 2))
        bodies = []
        with http_client(self.provider.url.removesuffix("/v1")) as http:
            for books, to in (self.direct, http), (self.proxied, self.rig.http):
                self.provider.answer = lambda seen, books=books: books.bill(seen, say)
                Client(to, protocol=self.protocol).send(self.history, **self.fields)
                bodies.append(self.provider.last.body | {"model": ""})
        self.rig.settle()
        if self.is_agent:
            output = f"{prose(name, words // 2)} {name}x {prose(name, words // 2)}"
            self.history += [call(name) | {"content": say.text}, result(name, output)]
        else:
            self.history += [assistant(say.text), user(prose(f"ask {name}", words // 2))]
        return bodies[0] == bodies[1]

    def steps(self, count, **manner):
        return [self.step(**manner) for _ in range(count)]

    @property
    def usage(self):
        return self.rig.http.get("/context/usage").json()["total"]

    @property
    def compressions(self):
        return [row["number"] for row in self.rig.ledger() if row["compression"]]

    def reason(self, number):
        return self.rig.http.get(f"/context/conversations/talk/requests/{number}").json()["request"]["auto"]


@pytest.mark.parametrize("is_agent", [True, False], ids=["agent", "chat"])
@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_short_conversation_is_untouched_and_the_saving_is_the_providers_at_every_length(
    start, provider, kind, is_agent
):
    chance = random.Random(f"{kind} {is_agent}")
    trial, history_tokens = Trial(start, provider, kind, is_agent), 0
    for _ in range(36):
        words = chance.choice([20, 200, 1000, 2000, 4000])
        is_same = trial.step(words, pause=chance.choices([5, 60, 700, 4000], weights=[30, 6, 1, 1])[0])
        saved = trial.direct.dollars - trial.proxied.dollars
        if history_tokens < 15_000:
            assert is_same
            assert saved == 0
        # Where the saving passes through nought, a share of it means nothing.
        assert trial.usage["saved_usd"] == pytest.approx(saved, rel=0.05, abs=0.005 * trial.direct.dollars)
        history_tokens += words + 250
    assert trial.usage["cost_usd"] == pytest.approx(trial.proxied.dollars, rel=0.002)
    originals = [row["original_tokens"] for row in trial.rig.ledger()]
    assert originals == sorted(originals)


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_long_run_costs_less_and_no_summary_is_late_or_wasted(start, provider, kind):
    trial = Trial(start, provider, kind)
    trial.steps(70, words=1200)
    assert trial.proxied.dollars < 0.95 * trial.direct.dollars
    assert trial.proxied.own_dollars < 0.05 * trial.direct.dollars
    assert {row["action"] for row in trial.rig.ledger()} == {"none", "compressed"}
    assert len([seen for seen in provider.summaries if "TOOL:" in seen.text]) <= len(trial.compressions) + 1
    assert "Audit the parts list." in provider.last.text


def test_the_cheaper_a_cache_read_is_the_longer_a_history_is_kept(start, provider):
    def first_compression(read_price):
        trial = Trial(start, provider, prices=Books(rules=ANTHROPIC, read_price=read_price).prices)
        trial.rig.http.delete("/context/conversations/talk")
        return next(number for number in range(100) if not trial.step())

    assert first_compression(0.3) + 10 < first_compression(0.075)


@pytest.mark.parametrize(
    ("kind", "route", "pause", "is_folded"),
    [
        ("claude", {}, 290, False),
        ("claude", {}, 310, True),
        ("claude for an hour", {}, 3500, False),
        ("claude for an hour", {}, 3700, True),
        ("gpt at breakpoints", {}, 1700, False),
        ("gpt at breakpoints", {}, 1900, True),
        ("claude", {"cache_seconds": 30}, 40, True),
        ("claude", {"cache_seconds": 900}, 800, False),
    ],
)
def test_a_long_history_is_compressed_once_its_cache_has_expired(start, provider, kind, route, pause, is_folded):
    trial = Trial(start, provider, kind, **route)
    assert all(trial.steps(6, words=3000))
    trial.step(pause=pause)
    assert (MARKER in provider.last.text or "left out" in provider.last.text) == is_folded
    assert trial.reason(7).startswith("The provider's cache had expired" if is_folded else "The cache is warm")


def test_instructions_and_tools_do_not_count_as_history(start, provider):
    trial = Trial(start, provider)
    trial.fields["tools"] = tools_for("messages", words=60_000)
    assert all(trial.steps(5, words=2500, pause=4000))


def test_the_clients_tools_stay_in_claudes_cache_when_the_recall_tool_joins_them(start, provider):
    trial = Trial(start, provider)
    trial.fields["tools"] = tools_for("messages", words=20_000)
    trial.steps(24, words=2000)
    rows, (number, *_) = trial.rig.ledger(), trial.compressions
    assert rows[number - 1]["cached_tokens"] > 20_000
    assert [trial.reason(one).rpartition(", so ")[2] for one in (number - 1, number)] == ["it is due.", "it was done."]


def test_no_request_waits_for_a_summary_while_the_cache_is_warm(start, provider):
    trial = Trial(start, provider)
    provider.summarise = lambda _: Say("They checked some parts.", delay=30)
    trial.rig.settle = lambda: None
    trial.steps(34, words=1000)
    assert trial.reason(34).endswith("it is due.")
    assert {row["action"] for row in trial.rig.ledger()} == {"none"}


def test_a_task_is_never_cut_to_save_money(start, provider):
    trial = Trial(start, provider)
    trial.history[1] = user(prose("lease", 40_000))
    assert all(trial.steps(4, words=500, pause=4000))
    assert trial.reason(4).endswith("would gain too little.")


@pytest.mark.parametrize(
    "route", [{"prices": {}, "model": "openai/mock"}, {"compression": {}}], ids=["no price", "unset"]
)
def test_otherwise_nothing_is_folded_before_the_window(start, provider, route):
    assert all(Trial(start, provider, **route).steps(6, words=8000, pause=4000))


def test_a_prompt_stays_under_a_price_tier(start, provider):
    """Haiku 5.5 costs five times as much above 100,000 tokens. This history grows too fast for any rent."""
    table = catalog.facts("claude-haiku-5-5").prices.per_million()
    trial = Trial(start, provider, model="openai/claude-haiku-5-5", prices={"cache_read": table[2] / 1000})
    trial.steps(7, words=24_000)
    rows = trial.rig.ledger()
    assert max(row["forwarded_tokens"] for row in rows) < 100_000 < rows[-1]["original_tokens"]


def test_a_request_above_a_tier_is_billed_at_its_prices(start, provider):
    trial = Trial(start, provider, model="openai/claude-haiku-5-5", compression={"max_tokens": 60_000})
    trial.direct.tier = trial.proxied.tier = 100_000, 5
    trial.steps(7, words=24_000)
    assert trial.usage["cost_without_proxy_usd"] == pytest.approx(trial.direct.dollars, rel=0.01)
    assert trial.usage["cost_usd"] == pytest.approx(trial.proxied.dollars)


def test_passages_cost_a_chat_no_more_than_its_fold_saves(start, provider):
    trial = Trial(start, provider, is_agent=False)
    trial.history = [OPENING[0], user("The vault code is quokka7391."), assistant("Ok."), *turns(30, words=300)]
    trial.history.append(user(f"What is the vault code? {prose(1, 20)}"))
    trial.step(words=40)
    assert "quokka7391" in provider.last.lines[-1].text
    before = trial.proxied.dollars, trial.direct.dollars
    trial.steps(6, words=40)
    assert trial.proxied.dollars - before[0] < 1.2 * (trial.direct.dollars - before[1])


@pytest.mark.parametrize(
    ("route", "reads_all"),
    [({}, False), ({"recall": {"max_tokens": 0}}, True), ({"compression": {}, "context_window": 9000}, True)],
    ids=["to save money", "with no way back", "to fit the window"],
)
def test_the_summariser_reads_stubs_only_to_save_money(start, provider, route, reads_all):
    trial = Trial(start, provider, **route)
    trial.steps(60, words=600)
    assert ("c2x" in provider.summaries[0].text) == reads_all
    assert "Audit the parts list." in provider.summaries[0].text


def test_the_calls_of_a_summariser_with_no_price_are_not_taken_for_free(start, provider):
    local = {"name": "local", "model": "openai/mock", "context_window": 50_000}
    trial = Trial(start, provider, summary={"route": "local"}, routes=[local])
    trial.steps(6, words=4000)
    assert trial.usage["unpriced_requests"] == 0
    trial.step(pause=4000)
    assert (trial.usage["unpriced_requests"], trial.rig.ledger()[-1]["lacks_a_price"]) == (1, True)


@pytest.mark.parametrize(
    ("model", "stand_in"),
    [
        ("claude-sonnet-4-7", "claude-sonnet-4-6"),
        ("claude-haiku-4-9-20270101", "claude-haiku-4-5"),
        ("gpt-5.3-pro", "gpt-5.2-pro"),
        ("claude-sonnet-4-6", None),
        ("gpt-9-unheard-of", None),
        ("llama-9-8b", None),
    ],
)
def test_a_new_version_is_priced_as_the_nearest_and_shown_as_an_estimate(start, model, stand_in):
    rig = start(model=f"openai/{model}")
    rig.client().say("Hello.")
    (row,) = rig.ledger()
    facts = catalog.facts(stand_in or model)
    assert row["priced_as"] == stand_in
    assert (row["prices"] and row["prices"]["input"]) == (facts and facts.prices.per_million()[0])
    assert rig.http.get("/context/usage").json()["total"]["estimated_requests"] == bool(stand_in)
