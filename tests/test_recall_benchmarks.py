import json
from functools import partial

import pytest

from benchmarks import contenders, datasets, definitions, keys, retention
from context_proxy.recall.key_prompts import Entry, notes_prompt, query_prompt
from testbed.provider import Provider
from testbed.replies import Say
from tests.support.clients import prose

FACTS = {2: "My ferret bit the postman.", 5: "I bought an oboe.", 6: "Thanks!", 8: "Thanks!"}
RECORDED = {
    "notes": [{"messages": [2], "note": "Odile has a pet"}, {"messages": [5, 8], "note": "Bram plays music"}],
    "query_words": {"Which instrument?": "flute oboe", "Which instrument? And why?": "hobby"},
}


@pytest.fixture
def chat(tmp_path):
    turns = [
        {"speaker": ("Odile", "Bram")[index % 2], "dia_id": f"D{index}", "text": FACTS.get(index) or prose(index, 60)}
        for index in range(80)
    ]
    qa = [
        {"question": "Any pet?", "answer": "A ferret", "evidence": ["D2"], "category": 1},
        {"question": "Which instrument?", "answer": "An oboe", "evidence": ["D5"], "category": 4},
        {"question": "Which instrument? And why?", "evidence": ["D5"], "category": 5},
    ]
    conversation = {"speaker_a": "Odile", "session_1": turns, "session_1_date_time": "2 May 2020"}
    (tmp_path / "chats.json").write_text(json.dumps([{"sample_id": "tiny", "conversation": conversation, "qa": qa}]))
    return datasets.load(tmp_path / "chats.json")[0]


@pytest.fixture
def replay(tmp_path):
    (tmp_path / "keys.json").write_text(json.dumps({"tiny": RECORDED}))
    return keys.Replay(tmp_path / "keys.json")


def reply_to(provider, messages):
    return contenders.post(provider.url, {"model": "any", "messages": messages})["choices"][0]["message"]["content"]


def prompt_on(chat, indexes):
    return notes_prompt([Entry(n, "user", chat.messages[index]["content"]) for n, index in enumerate(indexes, 1)])


def test_a_replayed_note_cites_the_messages_that_each_prompt_holds(provider, chat, replay):
    keys.script(provider, replay, chat)
    assert reply_to(provider, prompt_on(chat, range(1, 7))) == "2: Odile has a pet\n5: Bram plays music"
    assert reply_to(provider, prompt_on(chat, range(8, 12))) == "1: Bram plays music"
    assert reply_to(provider, prompt_on(chat, range(6, 8))) == "none"  # message 6 has the same text as message 8
    assert replay.covers(chat) and not replay.covers(chat._replace(name="other"))


def test_each_question_gets_its_own_words(provider, chat, replay):
    longer = datasets.Question("Which instrument? And why?", [5], "single-hop")
    keys.script(provider, replay, chat._replace(questions=[*chat.questions, longer]))
    asked = ["Which instrument?", longer.text, "Any pet?", "Thanks."]
    assert [reply_to(provider, query_prompt(text, "")) for text in asked] == ["flute oboe", "hobby", "none", "none"]


def test_a_real_model_is_asked_each_prompt_once(provider, chat):
    with Provider() as real:
        real.write_notes, real.write_query_words = lambda _: Say("1: a note"), lambda _: Say("some words")
        model = keys.Model("openai/any", real.url)
        for _ in range(2):
            keys.script(provider, model, chat)
            assert reply_to(provider, prompt_on(chat, [2])) == "1: a note"
            assert reply_to(provider, query_prompt("Any pet?", "")) == "some words"
        assert (len(real.notes), len(real.queries)) == (1, 2)


@pytest.mark.parametrize(
    ("row", "multi_hop", "single_hop"), [("notes", True, False), ("query words", False, True)], ids=["notes", "words"]
)
def test_replayed_keys_bring_back_evidence_that_shares_no_word_with_its_question(
    provider, chat, replay, row, multi_hop, single_hop
):
    provider.summarise = contenders.filler
    with contenders.proxy(provider, {"context_window": 2048, "recall": retention.KEY_ROWS[row]}) as send:
        outcomes = retention.measure([chat], provider, send, partial(retention.prepare_keys, replay))
    assert outcomes == {"multi-hop": [multi_hop], "single-hop": [single_hop]}


@pytest.mark.parametrize(("recall", "found"), [({}, True), ({"max_tokens": 0}, False)])
def test_only_folded_functions_with_a_name_of_their_own_are_asked_for(provider, recall, found):
    main = f"# {prose(20, 400)}\n\ndef main():\n    pass\n\n"
    files = {"zoo.py": f"{main}def feed_ferret():\n    pass\n\n# {prose(21, 400)}", "cli.py": main}
    files |= {f"notes{number}.txt": prose(number, 400) for number in range(12)}
    files["last.py"] = "def in_view():\n    pass"
    provider.summarise = contenders.filler
    with contenders.proxy(provider, {"context_window": 4096, "recall": recall}) as send:
        outcomes = definitions.measure(files, provider, send, sample=10)
    assert outcomes == {"By name": [found], "By name and path": [found]}
