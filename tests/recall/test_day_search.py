"""Dates in recalled passages, and the search by day, through a proxy whose clock the tests set."""

import time
from datetime import UTC, datetime

import pytest

from context_proxy.history.conversation import RECENT_REQUESTS
from context_proxy.recall import day_search
from tests.recall.test_search import recalled
from tests.support.clients import assistant, call, prose, result, turns, user
from tests.support.database import run_script

FACT = "The side gate opens with 4817."
DATED_FACT = f"<<< Tuesday 2026-05-05, 3 days ago\n<<< USER\n{FACT}"


@pytest.fixture
def set_day(monkeypatch):
    """Sets the clock to noon on a day of May 2026."""
    real, began = time.time, time.time()

    def set_day(day):
        noon = datetime(2026, 5, day, 12, tzinfo=UTC).timestamp()
        monkeypatch.setattr(time, "time", lambda: noon + real() - began)

    return set_day


def talk_until_friday(rig, set_day, **options):
    client = rig.client(**options)
    set_day(4)
    client.say("The ferry leaves at dawn.")
    set_day(5)
    client.say(FACT)
    set_day(8)
    for number in range(RECENT_REQUESTS + 1):
        client.say(prose(number, 150))
    return client


def test_a_date_stays_the_same_past_midnight_after_a_restart_and_in_the_inspector(start, provider, store_url, set_day):
    rig = start({"store": store_url})
    history = [*talk_until_friday(rig, set_day).messages, user("What opens the side gate?")]
    rig.restart()
    rig.client().send(history)
    text = recalled(provider)
    assert DATED_FACT in text
    assert "2026-05-08" not in text

    set_day(9)
    rig.restart()
    rig.client().send([*history, call("c"), result("c", "Open.")])
    assert recalled(provider) == text
    rows = rig.http.get(f"/context/conversations/talk/requests/{len(rig.ledger())}?limit=100").json()["data"]
    assert rows[len(history) - 1]["recalled_text"].startswith(text)


@pytest.mark.parametrize("protocol", ["responses", "messages"])
def test_a_warm_turn_dates_passages_with_no_query(start, provider, set_day, protocol, monkeypatch):
    client = talk_until_friday(start(), set_day, protocol=protocol)
    monkeypatch.delattr(day_search, "request_times")
    client.say("What opens the side gate?")
    assert DATED_FACT in recalled(provider)


def test_a_question_that_names_a_day_finds_it_with_no_word_in_common(start, provider, set_day):
    rig = start(recall={"max_tokens": 70})
    talk_until_friday(rig, set_day).say("What did I tell you last Tuesday?")
    assert DATED_FACT in recalled(provider)
    rows = rig.http.get(f"/context/conversations/talk/requests/{len(rig.ledger())}").json()["data"]
    assert "arrived on a day that the question names" in rows[2]["reason"]


def stamped_days(*days):
    return [one for stamp, text in days for one in (user(f"[{stamp}] {text}"), assistant("Oh."), *turns(12))]


def test_a_question_that_names_a_day_finds_what_was_told_of_it_later(start, provider):
    history = stamped_days(("9 March 2022", "I went rowing yesterday."), ("17 March 2022", "I went bowling yesterday."))
    start(recall={"max_tokens": 100}).client().send([*history, *turns(30), user("What did I do on 16 March 2022?")])
    assert "bowling" in recalled(provider) and "rowing" not in recalled(provider)


def test_so_does_one_in_another_conversation(start, provider):
    rig = start(recall={"scope": "user"})
    history = [user("[2022-03-17] Hi."), assistant("Hi."), *turns(15), user("I went bowling yesterday.")]
    rig.client("earlier", user="ann").send(history)
    rig.client(user="ann").send([user("What did I do on 16 March 2022?")])
    assert "bowling" in provider.last.text


@pytest.mark.parametrize(("month", "game"), [("March", "chess"), ("June", "poker"), ("September", "darts")])
def test_a_question_that_names_a_month_prefers_its_messages(start, provider, month, game):
    days = [("9 March 2022", "chess"), ("9 June 2022", "poker"), ("9 September 2022", "darts")]
    history = stamped_days(*((stamp, f"The club's tournament is {name}.") for stamp, name in days))
    question = user(f"Which tournament did the club have in {month} 2022?")
    start(recall={"max_tokens": 75}).client().send([*history, *turns(30), question])
    assert [name for _, name in days if name in recalled(provider)] == [game]


def test_a_history_that_came_in_bulk_is_not_dated_or_found_by_day(start, provider, set_day):
    client = start().client()
    client.messages = [user(FACT), *turns(30)[1:]]
    set_day(5)
    client.say("Hello.")
    set_day(8)
    client.say("What did I tell you last Tuesday?")
    assert recalled(provider) == ""
    client.say("What opens the side gate?")
    assert FACT in recalled(provider)
    assert "2026" not in recalled(provider)


def test_recall_goes_on_without_dates_when_they_cannot_be_read(start, provider, set_day, caplog, monkeypatch):
    rig = start()
    client = talk_until_friday(rig, set_day)
    rig.restart()
    read = day_search.request_times

    async def without_the_table(*arguments, **keywords):
        run_script(rig.settings.store, "ALTER TABLE cp_requests RENAME TO away")
        try:
            return await read(*arguments, **keywords)
        finally:
            run_script(rig.settings.store, "ALTER TABLE away RENAME TO cp_requests")

    with monkeypatch.context() as patch:
        patch.setattr(day_search, "request_times", without_the_table)
        client.say("What opens the side gate?")
    assert FACT in recalled(provider)
    assert "2026" not in recalled(provider)
    assert "without their dates" in caplog.text
    assert rig.metric("troubles_total") == 1

    client.say("What opens the side gate?")
    assert DATED_FACT in recalled(provider)


def test_the_notes_model_is_told_each_days_date(start, provider, set_day):
    rig = start(recall={"notes_route": "chat"})
    talk_until_friday(rig, set_day)
    rig.settle()
    (asked,) = (seen.lines[-1].text for seen in provider.notes if FACT in seen.text)
    assert asked.startswith("Write notes on these messages of 5 May 2026:")
    assert "ferry" not in asked


ROME = "I got back from Rome yesterday."
DATED_ROME = ROME.replace("yesterday", "(4 May 2026)")


@pytest.mark.parametrize("stamp", ["[1:56 pm on 21 June, 2023]", "[Wed 2023-06-21 13:56 UTC]", "(2023-06-21T13:56Z)"])
@pytest.mark.parametrize("scope", ["conversation", "user"])
def test_a_clients_stamp_dates_what_follows_and_a_relative_time_is_resolved_beside_its_quote(
    start, provider, stamp, scope
):
    rig = start(recall={"scope": scope})
    days = [user(f"{stamp} Hi."), assistant("Hi."), user(ROME), assistant("Oh."), user("[3 July 2023] Back again.")]
    history, question = [*days, assistant("Welcome."), *turns(30)], user("When did I get back from Rome?")
    if scope == "user":
        rig.client("earlier", user="ann").send([*history, user("Bye.")])
    rig.client(user="ann").send([*history, question] if scope == "conversation" else [question])
    before, _, after = provider.last.text.partition(f"<<< USER\n{ROME}\n")
    assert "<<< 21 June 2023\n" in before and after.startswith('<<< "yesterday" means 20 June 2023\n')


def test_a_pasted_line_of_a_log_does_not_date_what_arrives_after_it(start, provider, set_day):
    client = start().client()
    set_day(5)
    for text in "Hello.", "[2019-01-02 10:00] disk full", ROME:
        client.say(text)
    set_day(8)
    for number in range(12):
        client.say(prose(number, 150))
    client.say("When did I get back from Rome?")
    assert f'{ROME}\n<<< "yesterday" means 4 May 2026' in recalled(provider)


def test_the_summariser_is_told_the_day_of_each_message_and_what_yesterday_was(start, provider, set_day):
    client = start().client()
    set_day(5)
    client.say(ROME)
    set_day(8)
    for number in range(12):
        client.say(prose(number, 150))
    first = provider.summaries[0].text
    assert f"<transcript>\nDATE: 5 May 2026\nUSER: {DATED_ROME}\nASSISTANT: " in first
    assert "\nDATE: 8 May 2026\nUSER: " in first


def test_on_a_conversations_first_day_the_summariser_is_told_only_what_yesterday_was(start, provider, set_day):
    client = start().client()
    set_day(5)
    for text in ROME, *(prose(number, 150) for number in range(12)):
        client.say(text)
    assert f"<transcript>\nUSER: {DATED_ROME}\n" in provider.summaries[0].text


def test_each_chunk_of_a_stamped_history_opens_with_its_day(start, provider):
    start().client().send([user("[3 July 2023] Hi."), assistant("Hi."), *turns(60), user("Next.")])
    chunks = [seen.text for seen in provider.summaries if "USER:" in seen.text]
    assert len(chunks) > 1 and all("<transcript>\nDATE: 3 July 2023\n" in chunk for chunk in chunks)
