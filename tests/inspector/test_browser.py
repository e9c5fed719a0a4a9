"""The inspector in real Chromium, against the real command."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from playwright.sync_api import Browser, Locator, Page, Route, expect, sync_playwright

from testbed.billing import PRICES
from testbed.process import ProxyProcess
from testbed.provider import Provider, error, note_tags
from testbed.replies import Say
from tests.support.clients import turns
from tests.support.database import run_script
from tests.support.programs import require
from tests.support.rig import Rig

SYSTEM = {"role": "system", "content": "You plan festivals."}
FACT = "The side gate opens with the code 4817."
QUESTION = "Which code opens the gate?"
MARKUP = '<img src="/planted" onerror="alert(1)"><script>alert(2)</script><style>*{display:none}</style>&amp;'
TURNS = 30


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def alternating(texts: list[str]) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def filler(number: int) -> str:
    return f"Item {number} is on the list. " + "Volunteers carry benches across town all morning. " * 6


class Site:
    """A running proxy, as its clients use it."""

    def __init__(self, url: str, folder: Path) -> None:
        self.url, self.folder = url, folder

    def call(self, path: str, body: Any = None, **headers: str) -> Any:
        request = Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    def send(self, name: str, *messages: dict[str, Any], model: str = "priced", key: str = "") -> None:
        headers = {"x-conversation-id": name, "x-context-history": "append", **({"x-api-key": key} if key else {})}
        self.call("/v1/chat/completions", {"model": model, "messages": messages}, **headers)

    def ledger(self, name: str) -> list[dict[str, Any]]:
        return self.call(f"/context/conversations/{name}/requests")["data"]

    def link(self, name: str = "", query: str = "") -> str:
        return f"{self.url}/ui/#/{'c/' if name else 'conversations'}{quote(name, safe='')}{query}"


def serve(folder: Path, provider: Provider, **settings: Any) -> ProxyProcess:
    defaults = {"api_base": provider.url, "api_key": "unused", "transport": "direct", "context_window": 1500}
    routes = [
        {"name": "priced", "model": "openai/gpt-4o"},
        {"name": "unpriced", "model": "openai/home-made"},
        {"name": "brittle", "model": "openai/home-made", "summary": {"route": "down"}},
        {"name": "down", "model": "openai/down"},
        {"name": "all", "model": "openai/gpt-4o", "protocols": ["messages"]},
        {"name": "memory", "model": "openai/gpt-4o", "recall": {"scope": "user"}},
        {"name": "roomy", "model": "openai/gpt-4o", "context_window": 32000},
        {
            "name": "tool",
            "model": "openai/gpt-4o",
            "context_window": 32000,
            "recall": {"tool": "always", "max_tokens": 0},
        },
    ]
    return ProxyProcess(folder, {"defaults": defaults, "routes": routes, **settings})


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = require("chromium")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def model(browser: Browser) -> Iterator[Provider]:
    with Provider() as provider:
        provider.answer = lambda seen: Say(MARKUP if MARKUP in seen.text else "Understood.")
        provider.summarise = lambda seen: (
            error(500, "down")
            if seen.body["model"] == "down"
            else Say(f"{MARKUP} was said.")
            if "planted" in seen.text
            else note_tags(seen)
        )
        yield provider


@pytest.fixture(scope="module")
def site(model: Provider, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    """Has no auth. Its conversation "festival" opens with FACT and ends, many turns later, with QUESTION."""
    with serve(folder := tmp_path_factory.mktemp("open"), model) as proxy:
        site = Site(proxy.url, folder)
        for text in [FACT, *map(filler, range(2, TURNS)), QUESTION]:
            site.send("festival", SYSTEM, user(text))
        yield site


@pytest.fixture(scope="module")
def guarded(model: Provider, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    keys = [{"name": name, "key": f"{name}-key"} for name in ("web", "app", "idle")]
    with serve(folder := tmp_path_factory.mktemp("auth"), model, auth={"keys": keys, "admin_key": "admin"}) as proxy:
        site = Site(proxy.url, folder)
        for tenant in ("web", "app"):
            site.send("shared", user(f"Hello from {tenant}."), key=f"{tenant}-key")
        yield site


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """Every test also fails on a script error, a policy violation, an alert, or a request for anything foreign."""
    page = browser.new_page(color_scheme="light")
    faults: list[str] = []
    own = re.compile(
        r"http://127\.0\.0\.1:\d+(/prefix)?/(ui/(\w+\.(js|css|svg))?$|context/(conversations|users|status|usage))"
    )
    page.on("pageerror", lambda problem: faults.append(str(problem)))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: None if own.match(request.url) else faults.append(request.url))
    page.on("console", lambda line: None if line.text.startswith("Failed to load") else faults.append(line.text))
    yield page
    page.close()
    assert faults == []


def sent(page: Page) -> Locator:
    return page.get_by_role("region", name="The client sent")


def got(page: Page) -> Locator:
    return page.get_by_role("region", name="The model got")


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def figure(page: Page, label: str) -> Locator:
    return page.locator(".ledger div").filter(has=page.get_by_text(label, exact=True)).locator("dd")


def rows(within: Page | Locator) -> Locator:
    return within.locator("tbody tr")


def enter_key(page: Page, key: str) -> None:
    page.get_by_role("dialog").get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def tab_to(page: Page, target: Locator) -> None:
    expect(target).to_be_visible()
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return expect(target).to_have_css("outline-style", "solid")
    pytest.fail(f"Tab does not reach {target}")


def test_the_list_is_paged_and_searchable(page: Page, site: Site) -> None:
    for number in range(30):
        site.send(f"batch-{number:02}", user(f"Opening words {number}."))
    page.goto(site.link(query="?q=batch-"))
    expect(rows(page)).to_have_count(25)
    expect(rows(page).first).to_contain_text("batch-29")
    button(page, "Older").click()
    expect(rows(page)).to_contain_text([f"batch-0{number}" for number in (4, 3, 2, 1, 0)])
    expect(button(page, "Older")).to_be_disabled()
    for go_back in (page.go_back, page.get_by_role("main").get_by_role("link", name="Conversations").click):
        page.get_by_role("link", name="batch-03").click()
        expect(sent(page)).to_be_visible()
        go_back()
        expect(rows(page)).to_have_count(5)
    button(page, "Newer").click()
    expect(rows(page)).to_have_count(25)
    page.get_by_label("Search conversations").fill("no such words")
    expect(page.get_by_text("No conversation matches")).to_be_visible()
    page.get_by_label("Search conversations").fill("WORDS 17")
    expect(rows(page)).to_have_count(1)
    page.get_by_role("link", name="batch-17").click()
    expect(sent(page)).to_contain_text("The whole conversation was within the limits.")
    page.go_back()
    expect(rows(page)).to_have_count(1)


@pytest.mark.parametrize(
    ("route", "saving"),
    [("priced", r"\$0\.\d+ lost"), ("unpriced", r"[\d,]+ tokens lost"), ("brittle", r"[\d,]+ tokens saved")],
)
def test_a_saving_is_net_and_in_money_where_the_price_is_known(page: Page, site: Site, route: str, saving: str) -> None:
    """A history that is summarised and then never sent again costs more than it saves."""
    site.send(f"once-{route}", *alternating([filler(number) for number in range(41)]), model=route)
    page.goto(site.link(query=f"?q=once-{route}"))
    expect(rows(page).locator(".loss" if "lost" in saving else ".gain")).to_have_text(re.compile(saving))


def test_a_newcomer_finds_why_a_message_did_or_did_not_reach_the_model(page: Page, site: Site) -> None:
    page.goto(site.link("festival"))
    messages, search = sent(page).get_by_role("article"), sent(page).get_by_role("searchbox")
    search.fill("SIDE GATE")
    expect(messages).to_have_text([re.compile(f"Recalled.*{FACT}.*for the question in message {2 * TURNS - 1}")])
    expect(messages.locator(".reason")).to_contain_text("the question's words “code”, “opens”, “gate”")
    expect(messages.locator("mark")).to_have_text("side gate")
    search.fill("Item 12 is")
    expect(messages).to_have_text([re.compile("Summarised.*folded into the summary of messages 1 to")])
    sent(page).get_by_role("button", name="Kept").click()
    expect(sent(page)).to_contain_text("Only the kept messages were searched.")
    search.fill(f"#{2 * TURNS - 1}")
    expect(messages).to_have_text([re.compile("Kept.*Which code.*among the recent messages")])
    page.reload()
    expect(messages).to_have_count(1)


def test_what_the_model_got_is_what_the_provider_saw(page: Page, site: Site, model: Provider) -> None:
    seen = next(seen for seen in model.chats if seen.text.endswith(QUESTION))
    *earlier, latest = (message["content"] for message in seen.body["messages"])
    page.goto(site.link("festival"))
    got(page).get_by_text(re.compile(r"\d+ recent messages")).click()
    texts = got(page).locator(".text:visible")
    expect(texts).to_have_count(len(earlier) + 4)
    instructions, summary, *shown, recalled, question, reply = texts.all_text_contents()
    assert [f"{instructions.strip()}\n\n{summary.strip()}", *shown] == earlier
    assert (f"{recalled}\n\n{question}", reply) == (latest, "Understood.")
    assert FACT in recalled


def test_a_summary_opens_onto_its_messages(page: Page, site: Site) -> None:
    summaries = site.call(f"/context/conversations/festival/requests/{TURNS}")["summaries"]
    summary = summaries[-1]
    first, last = summary["start"] + 1, summary["end"]
    page.goto(site.link("festival"))
    got(page).get_by_text(f"{len(summaries)} summaries of messages 1–{last}").click()
    got(page).get_by_text(f"Summary of messages {first}–{last}").click()
    drawer = got(page).locator("details[open]").last
    expect(drawer.locator(".quote")).to_have_text(summary["text"])
    expect(drawer.locator(".index")).to_have_text([str(number) for number in range(first, last + 1)][:20])


def test_a_click_on_the_chart_shows_that_request_and_its_ledger(page: Page, site: Site) -> None:
    ledger = site.ledger("festival")
    row = next(row for row in ledger if row["compression"])
    page.goto(site.link("festival"))
    marks = page.locator(".chart .compression")
    expect(marks).to_have_attribute("d", re.compile(f"^(M[^M]+){{{sum(row['compression'] for row in ledger)}}}$"))
    expect(page.locator(".chart .limit")).to_be_attached()
    expect(page.locator(".legend")).to_contain_text(f"Limit {ledger[-1]['budget']:,}")
    box = marks.bounding_box()
    assert box
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(figure(page, "Request ID")).to_have_text(row["id"])
    expect(figure(page, "Original")).to_have_text(f"≈ {row['original_tokens']:,}")
    expect(figure(page, "Model")).to_have_text("openai/gpt-4o")
    expect(figure(page, "Prices per million tokens")).to_have_text("$2.50 in, $1.25 cached, $10.00 out")
    for label, field in (("Cost", "cost_usd"), ("Without the proxy", "cost_without_proxy_usd")):
        assert float(*amounts(figure(page, label))) == pytest.approx(row[field], rel=0.05)
    expect(figure(page, "Without the proxy")).to_contain_text("≈")
    for label in ("Forwarded", "Cached"):
        expect(figure(page, label)).to_have_text(f"{row[label.lower() + '_tokens']:,}")
    spent = f"{row['summariser_input_tokens']:,} in, {row['summariser_output_tokens']:,} out"
    expect(figure(page, "Summariser")).to_have_text(spent)
    expect(page).to_have_url(site.link("festival", f"?request={row['number']}"))


def test_it_works_by_keyboard_alone(page: Page, site: Site) -> None:
    ledger = site.ledger("festival")
    compression = next(row["number"] for row in ledger if row["compression"])
    page.goto(site.link(query="?q=festival"))
    tab_to(page, page.get_by_role("link", name="festival"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("slider"))
    expect(page.locator(".chart svg")).to_be_visible()
    for key, number in (("Home", 1), ("ArrowRight", 2), ("PageDown", compression), ("End", TURNS)):
        page.keyboard.press(key)
        expect(figure(page, "Request ID")).to_have_text(ledger[number - 1]["id"])
        expect(page.get_by_role("slider")).to_have_attribute("aria-valuenow", str(number))
    tab_to(page, last := button(sent(page), "Last page"))
    page.keyboard.press("Enter")
    expect(sent(page).get_by_role("article").last).to_contain_text(QUESTION)
    expect(last).to_be_focused()
    page.keyboard.type("/4817")
    expect(sent(page).get_by_role("article")).to_have_count(1)
    tab_to(page, got(page).locator("summary").first)
    for key in ("Enter", "Tab", "Enter"):  # the row of all the summaries, and then the first
        page.keyboard.press(key)
    expect(got(page).locator("details[open]").last).to_contain_text(FACT)


def test_a_degraded_request_says_so(page: Page, site: Site) -> None:
    site.send("outage", *alternating([filler(number) for number in range(41)]), model="brittle")
    page.goto(site.link("outage"))
    expect(page.locator(".verdict")).to_contain_text("Degraded")
    expect(page.locator(".chart .degraded")).to_be_visible()
    got(page).get_by_text("Digest of messages 1–").click()
    expect(got(page).locator("details[open]")).to_contain_text("folded before its summary was ready")


def test_an_agents_turn_shows_its_recalled_text_and_its_shortened_result(page: Page, site: Site) -> None:
    call = {"id": "call_1", "type": "function", "function": {"name": "read_log", "arguments": "{}"}}
    log = "\n".join(f"line {number}: all is well" for number in range(1500))
    step = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": log}]
    history = alternating([FACT, *(filler(number) * 20 for number in range(29)), QUESTION])
    site.send("agent", *history, *step, model="roomy")
    site.send("cramped", user("Read the log."), *step)
    page.goto(site.link("agent"))
    expect(got(page).locator(".quote.recalled")).to_contain_text(FACT)
    expect(got(page).locator(".index")).to_have_text(["31", "33"])
    got(page).get_by_text("1 recent message", exact=True).click()
    expect(got(page).locator("details[open]")).to_contain_text("Calls read_log")

    page.goto(site.link("cramped", "?fate=shortened"))
    expect(sent(page).get_by_role("article")).to_have_text([re.compile("Tool.*Shortened.*too bulky", re.DOTALL)])
    expect(sent(page).locator(".text").first).not_to_contain_text("line 500:")
    expect(sent(page).locator(".sent.part")).to_contain_text(["line 0:", re.compile("line 14")])
    button(sent(page), "Show more").click()
    expect(sent(page).locator(".text").first).to_contain_text(re.compile("line 200:.*not shown here", re.DOTALL))
    sent(page).get_by_text("As the model got it").click()
    button(sent(page).locator("details"), "Show more").click()
    expect(sent(page).locator("details .text")).to_contain_text("characters left out")
    expect(got(page).locator(".badge.shortened")).to_be_visible()
    sent(page).get_by_role("searchbox").fill("line 1200:")
    expect(sent(page).locator(".unsent mark")).to_have_text("line 1200:")


def test_look_ups_are_shown_in_order_as_text_and_lead_to_their_messages(
    page: Page, site: Site, model: Provider, monkeypatch: pytest.MonkeyPatch
) -> None:
    markup = MARKUP.replace("planted", "fetched")  # another test searches the list for that word
    calls = [("own1", "context_recall", {"ref": "m1"}), ("own2", "context_recall", {"ref": markup})]
    replies = iter([Say("Ready."), Say("Let me check.", calls), Say("Found it."), Say("Welcome."), Say("Bye.")])
    monkeypatch.setattr(model, "answer", lambda _: next(replies))
    site.send(
        "fetching", *alternating([f"{FACT} {markup}", *(filler(number) * 20 for number in range(30))]), model="tool"
    )
    for text in (QUESTION, "Thanks.", "That is all."):
        site.send("fetching", user(text), model="tool")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(site.link("fetching"))
    page.get_by_role("tab", name="The model got").click()
    expect(sent(page)).to_be_hidden()
    blocks = got(page).locator(".message:visible")
    order = [
        "recent messages",
        "Let me check.",
        "replayed with message 34",
        "Error",
        "Found it.",
        "2 recent",
        "That is all.",
    ]
    expect(blocks).to_contain_text(order)
    expect(page.locator(".chart .lookup")).to_have_attribute("d", re.compile("^M[^M]+$"))
    expect(figure(page, "Look-ups")).to_have_count(0)

    page.get_by_role("slider").press("PageUp")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuetext", re.compile("^Request 2: .*2 look-ups"))
    expect(figure(page, "Look-ups")).to_have_text("2")
    first_round = site.ledger("fetching")[1]["rounds"][0]
    expect(figure(page, "1 earlier round")).to_contain_text(f"{first_round['input_tokens']:,} in")
    expect(blocks).to_contain_text([QUESTION, "Let me check.", f"{FACT} {markup}", "Error", "Found it."])
    expect(page.locator("main :is(img, script, style)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_role("tab", name="The model got").press("ArrowLeft")
    sent(page).get_by_role("button", name="Kept").click()
    page.get_by_role("tab", name="The model got").click()
    tab_to(page, button(got(page), "Show message 1"))
    page.keyboard.press("Enter")
    expect(sent(page).get_by_role("article")).to_have_text([re.compile(f"Recalled.*{FACT}.*with a look-up")])
    expect(sent(page).get_by_role("heading")).to_be_focused()
    expect(sent(page).get_by_role("article")).to_be_in_viewport()


def test_the_tools_that_were_loaded_are_listed(page: Page, site: Site) -> None:
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "description": filler(n)}} for n in range(40)]
    choice = {"type": "function", "function": {"name": "tool_7"}}
    body = {"model": "priced", "messages": [user("Go.")], "tools": tools, "tool_choice": choice}
    site.call("/v1/chat/completions", body, **{"x-conversation-id": "toolbox"})
    page.goto(site.link("toolbox"))
    got(page).get_by_text("of 40 tools").click()
    expect(got(page).locator(".drawer")).to_contain_text("tool_choice called for it.tool_7")


def test_a_pinned_message_is_shown_as_such_with_its_reason(page: Page, site: Site) -> None:
    history = [user("# AGENTS.md instructions\n\nIndent with tabs."), user("Tidy the stalls.")]
    for number in range(40):
        call = {"id": f"call_{number}", "type": "function", "function": {"name": "tidy", "arguments": "{}"}}
        history += [{"role": "assistant", "tool_calls": [call]}]
        history += [{"role": "tool", "tool_call_id": call["id"], "content": filler(number)}]
    site.send("pinned", *history)
    page.goto(site.link("pinned", "?q=tabs"))
    expect(got(page).locator(".badge.pinned")).to_have_text(["Pinned: rules", "Pinned: task"])
    expect(sent(page).get_by_role("article")).to_contain_text("It is pinned, since it holds standing rules.")


def test_markup_is_shown_as_text_everywhere(page: Page, site: Site) -> None:
    name = '<img src="/planted">/export?#%'
    history = alternating([MARKUP, *map(filler, range(39)), f"What was planted? {MARKUP}"])
    site.send(name, {"role": "system", "content": MARKUP}, *history)
    page.goto(site.link(query="?q=planted"))
    expect(rows(page).locator(".excerpt")).to_have_text(MARKUP)
    page.get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(got(page).locator(".text:visible").filter(has_text='<img src="/planted"')).to_have_count(6)
    sent(page).get_by_role("searchbox").fill("<style>*{")
    expect(sent(page).locator("mark")).to_have_text(["<style>*{"] * 3)
    expect(sent(page).locator(".text").first).to_have_text(MARKUP)
    button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text(name)
    expect(page.locator(":is(main, dialog) :is(img, script, style)")).to_have_count(0)


def test_refresh_shows_a_new_request_unless_an_older_one_was_chosen(page: Page, site: Site) -> None:
    site.send("live", user("The first."))
    page.goto(site.link("live"))
    expect(got(page)).to_contain_text("The first.")
    site.send("live", user("The second."))
    button(page, "Refresh").click()
    expect(got(page)).to_contain_text("The second.")
    button(page, "Previous request").click()
    expect(page).to_have_url(site.link("live", "?request=1"))
    site.send("live", user("The third."))
    button(page, "Refresh").click()
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuemax", "3")
    expect(page.get_by_label("Request number")).to_have_value("1")


def test_export_and_delete(page: Page, site: Site) -> None:
    site.send("brief/1", SYSTEM, user("Hello."))
    page.goto(site.link("brief/1"))
    with page.expect_download() as download:
        button(page, "Export").click()
    assert download.value.suggested_filename == "brief_1.json"
    exported = json.loads(download.value.path().read_text())
    assert [message["content"] for message in exported["messages"]] == [SYSTEM["content"], "Hello.", "Understood."]
    assert exported["branches"] == [{"protocol": "chat"}]

    button(page, "Delete").click()
    page.keyboard.press("Enter")  # the focus starts on Cancel
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert len(site.call("/context/conversations?q=brief/1")["data"]) == 1
    button(page, "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.get_by_role("heading", name="Conversations")).to_be_visible()
    page.goto(site.link("brief/1"))
    expect(page.get_by_text("There is no conversation 'brief/1'.")).to_be_visible()


def test_a_chat_opens_on_its_own_branch_and_the_others_can_be_chosen(page: Page, site: Site) -> None:
    opening = [SYSTEM, *alternating(["Where to?", "Understood."])]
    for messages in ([*opening, user("Rome?")], [*opening, user("Oslo?")], [user("A title, please.")]):
        site.call("/v1/chat/completions", {"model": "priced", "messages": messages}, **{"x-conversation-id": "trip"})
    page.goto(site.link("trip"))
    expect(got(page)).to_contain_text("Oslo?")
    button(page, "Next request").click()
    expect(page.locator(".verdict")).to_contain_text("Side request")
    expect(page.locator("option:checked")).to_contain_text("A title, please.")
    page.get_by_role("combobox").select_option(index=1)
    expect(page.locator(".verdict")).to_contain_text("Other version of #3")
    page.get_by_role("tab", name="Stored messages").click()
    page.reload()
    expect(page.locator(".text")).to_have_text([SYSTEM["content"], "Where to?", "Understood.", "Rome?", "Understood."])
    button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("8 messages on 3 branches")


def test_results_stand_with_their_calls_and_what_is_shown_can_be_found(page: Page, site: Site) -> None:
    code = 'print("hi")\nexit()'
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {"code": code}} for name in ("run", "lint")]
    results = [
        {"type": "tool_result", "tool_use_id": "lint", "content": ""},
        {"type": "tool_result", "tool_use_id": "run", "content": "No such file.", "is_error": True},
    ]
    messages = [
        user("Über ticket #4521."),
        {"role": "assistant", "content": calls},
        {"role": "user", "content": results},
    ]
    body = {"model": "all", "system": "Be a pirate.", "messages": messages, "max_tokens": 50}
    site.call("/v1/messages", body, **{"x-conversation-id": "tools"})
    page.goto(site.link("tools"))
    for pane in (sent(page), got(page)):
        expect(pane.locator(".result")).to_have_text(
            [re.compile("of lint.*Empty"), re.compile("of run.*Failed.*No such")]
        )
    for search, found in (
        ("#4521", "#4521"),
        ("PIRATE", "pirate"),
        ('print("hi")', 'print("hi")'),
        ("über", "Über"),
        ("print(“hi”) exit", 'print("hi")\nexit'),
        ("file such", "such"),
    ):
        sent(page).get_by_role("searchbox").fill(search)
        expect(sent(page).locator("mark").first).to_have_text(found)
    button(got(page), "Show message 2").first.click()
    expect(sent(page).locator(".argument .text")).to_have_count(2)
    assert sent(page).locator(".argument .text").first.text_content() == code


def test_an_imported_conversation_has_no_requests_yet(page: Page, site: Site) -> None:
    (site.folder / "saved.json").write_text(json.dumps({"messages": alternating(["Hello.", "Good day."])}))
    command = [sys.executable, "-m", "context_proxy", "conversations", "import", "saved.json", "--id", "imported"]
    subprocess.run(command, cwd=site.folder, check=True, capture_output=True)
    page.goto(site.link("imported"))
    expect(page.locator(".text")).to_have_text(["Hello.", "Good day."])
    page.get_by_role("tab", name="Requests").click()
    expect(page.get_by_text("No requests yet")).to_be_visible()
    expect(button(page, "Export")).to_be_visible()


def test_it_opens_on_the_bill_and_on_what_is_not_working(page: Page, site: Site) -> None:
    site.send("ailing", *alternating([*map(filler, range(40)), QUESTION]), model="brittle")
    page.goto(f"{site.url}/ui/")
    expect(page.get_by_role("region", name="Degraded modes")).to_contain_text(
        "summariser is failing on the route brittle"
    )
    expect(page.get_by_role("banner")).to_contain_text("Every tenant")
    total = site.call("/context/usage")["total"]
    for label, field in (("Without the proxy", "cost_without_proxy_usd"), ("With the proxy", "cost_usd")):
        shown = page.locator(".totals div").filter(has_text=label).locator("dd").inner_text()
        assert float(shown.partition("$")[2]) == pytest.approx(total[field], rel=0.05)
    expect(page.locator("main")).to_contain_text(f"No price is known for {total['unpriced_requests']} of")
    assert float(page.locator(".days rect.with").last.get_attribute("height")) > 0
    costliest = site.call("/context/usage/conversations")["data"][0]["id"]
    expect(page.locator(".costliest tbody a").first).to_have_text(costliest)
    button(page, "Last month").click()
    page.reload()
    expect(page.get_by_text("No request in this period")).to_be_visible()
    page.goto(f"{site.url}/ui/#/?q=festival")  # a filter opens the list here too
    expect(rows(page)).to_have_count(1)


@pytest.fixture
def company(start: Callable[..., Rig], provider: Provider) -> Rig:
    """Last month had two chats. Since then "web" has saved and "app" has lost, and each has a user called ann."""
    now, provider.window = [time.time() - (time.gmtime().tm_mday + 1) * 86_400], None
    route = {"model": "openai/mock", "prices": PRICES, "context_window": 20_000, "compression": {"max_tokens": 1000}}
    keys = [{"name": name, "key": name} for name in ("web", "app")]
    rig = start(
        {"auth": {"keys": keys, "admin_key": "admin"}},
        routes=[{"name": "trial", "observe": 1, **route}],
        clock=lambda: now[0],
        **route,
    )
    for name in ("ended", "goes-on"):
        rig.client(name, key="web").send([user("Hello.")])
    now[0] = time.time()
    rig.client("goes-on", key="web").send([user("Hello again.")])
    rig.client("once", key="app").send([*turns(20), user("Go.")], user="ann")
    for name in ("chat", "trial"):
        for count in range(30, 34):
            rig.client(name, key="web").send([*turns(count), user("Go.")], model=name, user="ann")
    rig.settle()
    return rig


def open_as_admin(page: Page, rig: Rig, view: str = "") -> None:
    page.goto(f"{rig.url}/ui/#/{view}")
    enter_key(page, "admin")


def amounts(within: Locator) -> list[Decimal]:
    return [Decimal(amount) for amount in re.findall(r"\$([\d.]+)", within.inner_text())]


def test_the_overview_has_every_grouping_and_both_arms(page: Page, company: Rig) -> None:
    open_as_admin(page, company)
    groups = page.get_by_role("region", name="Who saved")
    expect(rows(groups)).to_have_text([re.compile("^app.*lost$"), re.compile("^web.*saved$")])
    button(groups, "By route").click()
    expect(rows(groups)).to_have_text([re.compile("^trial.*None$"), re.compile("^chat")])
    button(groups, "By user").click()
    page.reload()
    expect(rows(groups)).to_have_text([re.compile("^annapp.*lost$"), re.compile("^annweb")])
    observed, compressed = (page.get_by_role("group", name=name) for name in ("Observed", "Compressed"))
    report = company.http.get("/context/usage?by=arm", headers={"x-api-key": "admin"}).json()
    whole, planned, saving = amounts(observed)
    assert whole - planned == saving
    assert float(saving) == pytest.approx(report["data"][0]["would_save_usd"], abs=0.002)
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 700})
        assert observed.bounding_box()["y"] == compressed.bounding_box()["y"]


def test_estimates_are_marked_and_dollars_add_up_as_shown(page: Page, site: Site) -> None:
    cases = {
        (0.224, 0.307): ["≈ $0.22", "$0.31", "≈ $0.09 lost"],
        (12.301, 12.298): ["≈ $12.301", "$12.298", "≈ $0.003 saved"],
        (0.104, 0.0126): ["≈ $0.104", "$0.013", "≈ $0.091 saved"],
        (0.5, 0.5): ["$0.50", "$0.50", "None"],
    }

    def with_these_dollars(route: Route) -> None:
        answer = site.call(route.request.url.removeprefix(site.url))
        answer["data"] = [
            answer["data"][-1]
            | {
                "cost_without_proxy_usd": without,
                "cost_usd": cost,
                "saved_usd": without - cost,
                "estimated_requests": 0,
            }
            for without, cost in cases
        ]
        route.fulfill(json=answer | {"total": answer["data"][0]})

    page.route("**/context/usage**", with_these_dollars)
    page.goto(f"{site.url}/ui/")
    expect(rows(page.locator(".costliest"))).to_have_count(4)
    shown = [row.locator("td").all_inner_texts()[-3:] for row in rows(page.locator(".costliest")).all()]
    assert shown == list(cases.values())
    assert page.locator(".totals dd").all_inner_texts()[:3] == shown[0]


def test_every_list_and_message_agrees_with_its_filter(page: Page, company: Rig) -> None:
    open_as_admin(page, company, "?period=last")
    expect(page.locator(".costliest .name a")).to_have_text(["goes-on", "ended"])
    run_script(company.settings.store, f"DELETE FROM cp_usage WHERE day < {int(time.time() // 86_400)}")
    page.reload()
    expect(page.get_by_text("No request in this period")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("base URL")

    page.goto(f"{company.url}/ui/#/conversations?user=ann&q=trial")
    expect(page.get_by_text("Several tenants have a user with this ID")).to_be_visible()
    page.locator(".user").get_by_role("link", name="app").click()
    expect(button(page, "Erase user")).to_be_visible()
    page.get_by_label("Tenant").fill("nobody")
    expect(page.get_by_text("Nothing is stored for this user in the tenant nobody")).to_be_visible()
    page.get_by_label("User").fill("")
    expect(page.get_by_text("Nothing is stored in the tenant nobody")).to_be_visible()
    page.goto(f"{company.url}/ui/#/conversations?user=ann&pages=1_1")  # a page whose rows have all been deleted
    expect(rows(page)).to_have_count(3)
    expect(page).not_to_have_url(re.compile("pages"))


def test_what_tells_rows_apart_stays_on_a_narrow_screen(page: Page, company: Rig) -> None:
    person = "customer-0123456789-0123456789-0123456789-b"
    company.client("latest", key="app").send([*turns(20), user("Go.")], user=person)
    open_as_admin(page, company)
    for view, table in (("", ".costliest"), ("conversations", ".card:has(th:text('Route'))")):
        page.goto(f"{company.url}/ui/#/{view}")
        cells = rows(page.locator(table)).filter(has_text=person).locator("td")
        expect(cells.first).to_be_visible()
        for width in (1000, 820, 400):
            page.set_viewport_size({"width": width, "height": 700})
            whole = "cell => cell.clientWidth && cell.scrollWidth <= cell.clientWidth"
            shown = cells.evaluate_all(f"cells => cells.filter({whole}).map(cell => cell.innerText).join('|')")
            assert re.search(f"^latest.*[|]app[|]{person}[|].* lost", shown, re.DOTALL)
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_key_is_asked_for_and_kept_for_the_tab_alone(page: Page, guarded: Site) -> None:
    page.goto(guarded.link())
    enter_key(page, "ключ")
    expect(page.get_by_role("alert")).to_contain_text("printable ASCII")
    enter_key(page, "wrong")
    expect(page.get_by_role("dialog")).to_contain_text("did not accept that key")
    with page.expect_request("**/context/**") as request:
        enter_key(page, "web-key")
    assert request.value.headers["authorization"] == "Bearer web-key"
    page.reload()
    expect(rows(page)).to_have_text([re.compile("Hello from web")])
    expect(page.get_by_label("Tenant")).to_be_hidden()
    expect(page.get_by_role("banner")).to_contain_text("Tenant: web")
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length, document.cookie]") == [
        ["web-key"],
        0,
        "",
    ]

    page.goto(guarded.link("shared", "?tenant=app"))
    expect(sent(page)).to_contain_text("Hello from web.")
    button(page, "Key in use").click()
    button(page, "Forget the key").click()
    expect(page.get_by_text("This proxy needs a key")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("Hello from")
    page.goto(guarded.link())
    enter_key(page, "idle-key")
    expect(page.get_by_role("status").filter(has_text="No conversations yet")).to_contain_text(f"{guarded.url}/v1")


def test_the_admin_sees_every_tenant_and_chooses_between_namesakes(page: Page, guarded: Site) -> None:
    page.goto(guarded.link("shared"))
    enter_key(page, "admin")
    page.get_by_role("link", name="app", exact=True).click()
    expect(sent(page)).to_contain_text("Hello from app.")
    page.get_by_role("main").get_by_role("link", name="Conversations").click()
    expect(rows(page)).to_have_count(2)
    page.get_by_label("Tenant").fill("web")
    expect(rows(page)).to_have_text([re.compile("Hello from web")])


def test_a_key_narrows_the_view_with_no_auth_too(page: Page, site: Site) -> None:
    site.send("keyed", user("Mine alone."), key="a-provider-key")
    page.goto(site.link())
    button(page, "Key").click()
    enter_key(page, "a-provider-key")
    expect(rows(page)).to_have_text([re.compile("Mine alone")])


@pytest.mark.parametrize(
    ("fault", "words"),
    [(Route.abort, "The proxy did not answer"), (lambda route: route.fulfill(status=502, body="<p>"), "status 502")],
)
def test_a_failure_is_named_and_can_be_retried(
    page: Page, site: Site, fault: Callable[[Route], None], words: str
) -> None:
    page.route("**/context/**", lambda route: fault(route), times=1)
    page.goto(site.link("festival"))
    expect(page.locator(".notice")).to_contain_text(words)
    button(page, "Try again").click()
    expect(got(page)).to_contain_text(QUESTION)


def test_it_works_under_a_path_prefix(page: Page, site: Site) -> None:
    def gateway(route: Route) -> None:
        if "/prefix/" not in route.request.url:
            return route.abort()
        return route.continue_(url=route.request.url.replace("/prefix/", "/"))

    page.route("**", gateway)
    page.goto(f"{site.url}/prefix/ui/#/c/festival")
    expect(got(page)).to_contain_text(QUESTION)


def test_a_long_conversation_is_shown_a_page_at_a_time(page: Page, site: Site) -> None:
    site.send("long", *alternating([f"Note {number}." for number in range(1, 10_000)]), model="roomy")
    page.goto(site.link("long"))
    button(sent(page), "Last page").click()
    expect(sent(page).get_by_role("article").last).to_contain_text("Note 9999.")
    got(page).get_by_text(re.compile(r"[\d,]+ recent messages")).click()
    expect(got(page).locator("details[open] article")).to_have_count(20)
    assert page.locator("*").count() < 1000
    sent(page).get_by_role("searchbox").fill("Note 5000.")
    expect(sent(page).locator(".index")).to_have_text(["5,000"])


def test_the_chart_shows_a_stretch_of_many_requests(page: Page, site: Site) -> None:
    for number in range(520):
        site.send("busy", user(f"Turn {number + 1}."), model="roomy")
    page.goto(site.link("busy"))
    expect(page.locator(".timeline")).to_contain_text("21–520 of 520")
    button(page, "Earlier").click()
    expect(page.locator(".timeline")).to_contain_text("1–500 of 520")
    expect(got(page)).to_contain_text("Turn 20.")
    button(page, "Later").click()
    expect(page.locator(".timeline")).to_contain_text("21–520 of 520")
    page.get_by_label("Request number").fill("7")
    page.keyboard.press("Enter")
    expect(page.get_by_role("slider")).to_have_attribute("aria-valuetext", re.compile(r"^Request 7: \d+ original"))


def test_the_theme_follows_the_system_until_it_is_toggled(page: Page, site: Site) -> None:
    light, dark = "rgb(245, 246, 248)", "rgb(16, 19, 24)"
    page.goto(site.link())
    expect(page.locator("html")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("background-color", dark)
    button(page, "Switch to the light theme").click()
    page.reload()
    expect(page.locator("html")).to_have_css("background-color", light)


def test_nothing_overflows_a_narrow_screen(page: Page, site: Site) -> None:
    site.send(name := "w" * 200, user("x" * 3000))
    page.set_viewport_size({"width": 360, "height": 700})
    for address, ready in (
        (site.link(), "tbody"),
        (f"{site.url}/ui/", ".costliest tbody"),
        (site.link(name), ".kept .text >> nth=0"),
        (site.link("festival"), ".message.recalled >> nth=0"),
    ):
        page.goto(address)
        expect(page.locator(ready)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_user_is_listed_exported_and_erased(page: Page, site: Site) -> None:
    person = "a/b <i>ü</i>"
    for name, who in (("of-one-1", person), ("of-one-2", person), ("of-another", "other")):
        body = {"model": "priced", "messages": [user(f"Said in {name}.")], "user": who}
        site.call("/v1/chat/completions", body, **{"x-conversation-id": name})
    page.goto(site.link(query="?q=of-one-1"))
    page.get_by_role("link", name=person).click()
    expect(rows(page)).to_have_count(2)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export user").click()
    exported = Path(download.value.path()).read_text()
    assert ("of-one-2" in exported, "of-another" in exported) == (True, False)
    page.get_by_role("button", name="Erase user").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"2 conversations of {person}")
    expect(page.get_by_role("dialog")).to_contain_text("of-one-2, of-one-1")
    page.get_by_role("dialog").get_by_role("button", name="Erase").click()
    expect(page.get_by_text("Nothing is stored for this user")).to_be_visible()
    assert [row["id"] for row in site.call("/context/conversations?q=of-")["data"]] == ["of-another"]


def test_a_statement_is_added_withdrawn_and_restored(page: Page, site: Site) -> None:
    body = {"model": "memory", "messages": [user("Hello.")], "user": "pia"}
    site.call("/v1/chat/completions", body, **{"x-conversation-id": "of-pia"})
    page.goto(site.link(query="?user=pia"))
    page.get_by_text("Profile", exact=True).click()
    page.get_by_label("New statement").fill("No <b>olives</b>.")
    page.get_by_role("button", name="Add").click()
    expect(page.locator(".profile td").first).to_have_text("No <b>olives</b>.")
    page.get_by_role("button", name="Withdraw").click()
    expect(page.get_by_text("No statements in this space.")).to_be_visible()
    assert site.call("/context/users/pia/profile")["data"] == []
    page.get_by_role("button", name="Restore").click()
    expect(page.get_by_role("button", name="Withdraw")).to_be_visible()
    assert len(site.call("/context/users/pia/profile")["data"]) == 1
    site.call("/v1/chat/completions", body, **{"x-conversation-id": "again"})
    page.goto(site.link("again", "?user=pia"))
    expect(page.locator(".verdict")).to_contain_text("Added to")


def test_users_who_have_one_id_are_told_apart(page: Page, site: Site) -> None:
    for who in ("ann", "bob", ""):
        body = {"model": "priced", "messages": [user(f"Said by {who or 'nobody'}.")], "user": who}
        site.call("/v1/chat/completions", body, **{"x-conversation-id": "namesake"})
    page.goto(site.link(query="?q=nobody"))
    page.get_by_role("link", name="namesake").click()
    expect(page.locator(".task")).to_have_text("Said by nobody.")
    page.goto(site.link("namesake"))
    page.get_by_role("link", name="bob").click()
    button(page, "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("namesake, of bob, will be removed")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", name="Conversations")).to_be_visible()
    assert {row["user"] for row in site.call("/context/conversations?q=namesake")["data"]} == {"ann", None}


def test_damage_is_named(page: Page, site: Site) -> None:
    site.send("harmed", user("Hello."))
    (store,) = site.folder.glob("*.db")
    harmed = "conversation = (SELECT uid FROM cp_conversations WHERE name = 'harmed')"
    run_script(f"sqlite:///{store}", f"UPDATE cp_requests SET bill = X'ff' WHERE {harmed}")
    page.goto(site.link("harmed"))
    expect(page.get_by_text("Requests whose bill cannot be read: #1.")).to_be_visible()
