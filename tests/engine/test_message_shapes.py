"""The task and the last exchange survive a fold, however a client arranges its messages."""

import pytest

from tests.support.clients import MARKER, assistant, call, prose, result, turns, user

TASK = "Rename the billing module to invoicing."
DOCUMENT = prose(2, 1800)  # more than `pin.max_tokens`, and less than the budget


@pytest.fixture
def folded(start, provider):
    """Sends a history that is over the limit, and returns the model's prompt. Recall is off, so only pins keep text."""
    provider.window = 4000
    rig = start(context_window=4000, recall={"max_tokens": 0})

    def folded(messages, protocol="chat"):
        rig.client(protocol=protocol, max_tokens=200).send(messages)
        assert MARKER in provider.last.text
        return provider.last.text

    return folded


def steps(count, first=0):
    pairs = ((call(f"c{n}"), result(f"c{n}", prose(n, 100))) for n in range(first, first + count))
    return [message for pair in pairs for message in pair]


def text_steps(count, reply="<read_file><path>a</path></read_file>", label="[read_file for 'a'] Result:\n"):
    return [message for n in range(count) for message in (assistant(reply), user(label + prose(n, 100)))]


@pytest.mark.parametrize(
    ("tool", "output"),
    [
        ("ask_followup_question", "<answer>The second one.</answer>"),
        ("write_to_file", "The user refused.\n<feedback>Use tabs.</feedback>"),
    ],
)
def test_a_persons_answer_to_a_tool_stays_beside_the_task(folded, tool, output):
    answer = [assistant(f"<{tool}><path>a</path></{tool}>"), user(f"[{tool} for 'a'] Result:\n{output}")]
    prompt = folded([user(TASK), *text_steps(5), *answer, *text_steps(40)])
    assert TASK in prompt
    assert output in prompt


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("```bash\nls\n```", "<returncode>0</returncode>\n<output>"),
        ("<function=bash>\n<parameter=command>ls</parameter>\n</function>", "EXECUTION RESULT of [bash]:\n"),
        ("```sh\nls\n```", "exitcode: 0 (execution succeeded)\nCode output: "),
        ('{"tool": "list", "arguments": {}}', "Tool result: "),
    ],
    ids=["mini-swe-agent", "OpenHands", "AutoGen", "a call in JSON"],
)
def test_a_result_in_the_users_role_is_no_new_task(folded, reply, label):
    assert TASK in folded([user(TASK), *text_steps(40, reply, label)])


def test_a_long_task_is_not_displaced_by_an_untagged_note_after_it(folded):
    assert DOCUMENT in folded([user(DOCUMENT), user("Current time: 10:00."), *steps(40)])


def test_a_document_stays_with_the_request_that_follows_it(folded):
    assert DOCUMENT in folded([*turns(40), user(DOCUMENT), user("Translate it.")])


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_yes_arrives_with_its_question_before_a_prefill(folded, protocol):
    question = assistant(f"{prose(1, 1500)} Shall I drop the table?")
    history = [*turns(40), user("Look at the schema."), question, user("yes"), assistant("Sure,")]
    assert question["content"] in folded(history, protocol)


def test_a_document_stays_with_the_exchange_that_brought_it(folded):
    exchange = [user(DOCUMENT), user("That is the contract."), assistant("I have read it.")]
    prompt = folded([*turns(40), *exchange, user("Translate it.")])
    assert DOCUMENT in prompt
    assert turns(1)[0]["content"] not in prompt


@pytest.mark.parametrize("nudges", [1, 3])
def test_a_message_in_an_unknown_tag_stays_beside_the_task_that_it_follows(folded, nudges):
    history = [user(TASK)]
    for n in range(nudges):
        history += [*steps(3, first=3 * n), assistant("Let me look further."), user(f"<nudge>Go on {n}.</nudge>")]
    prompt = folded([*history, *steps(40, first=10)])
    assert TASK in prompt
    assert history[-1]["content"] in prompt


def test_a_message_in_a_tag_keeps_no_earlier_turn_of_a_plain_chat(folded):
    wrapped = [
        user(f"<said>{turn['content']}</said>") if turn["role"] == "user" else turn for turn in turns(20, words=90)
    ]
    assert TASK not in folded([user(TASK), assistant("Done."), *wrapped, user("<said>Thanks.</said>")])
