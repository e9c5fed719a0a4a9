import pytest

from context_proxy.protocols import ADAPTERS
from context_proxy.providers.catalog import count
from context_proxy.summaries.prompts import Source, Task, transcript
from context_proxy.summaries.rejections import BadSummaryError, accept
from tests.support.clients import MARKER, prose

SOURCE = "\n".join(f"USER: {prose(n)}" for n in range(5))
COUNTED = Source(Task.SPAN, SOURCE, count(SOURCE))


@pytest.mark.parametrize(
    ("reply", "cut_off", "kept"),
    [
        ("<think>Let me see.</think>\nThe gist.", False, "The gist."),
        ("Let me see.</think>The gist.", False, "The gist."),
        ("One thing. Another thi", True, "One thing."),
        ("第一句。第二", True, "第一句。"),
        (f"{MARKER}The gist.", False, "The gist."),
        ("The user said sorry and cannot come.", False, "The user said sorry and cannot come."),
    ],
)
def test_a_reply_is_cleaned(reply, cut_off, kept):
    assert accept(reply, COUNTED, cut_off=cut_off, limit=50, count=count) == kept


@pytest.mark.parametrize("reply", [SOURCE, SOURCE.replace("USER: ", ""), "Fresh words here. " * 200, "<think>endless"])
def test_an_echo_or_a_reply_longer_than_its_source_is_rejected(reply):
    with pytest.raises(BadSummaryError):
        accept(reply, COUNTED, cut_off=False, limit=5000, count=count)


def chat(*texts, names=("", "")):
    said = [
        {"role": ("user", "assistant")[n % 2], "content": text, "name": names[n % 2]} for n, text in enumerate(texts)
    ]
    text = transcript(map(ADAPTERS["chat"].read, said))
    return Source(Task.SPAN, text, 500)


LABELLED = chat("[4 May, 2023] Gina: I opened a store.", "Jon: I lost my job.", "Gina: Oh no.", "Jon: Yes.")
PLAIN = chat("Goal: a store for Gina.", "Rent one.", "Where?", "In town.")


@pytest.mark.parametrize(
    ("source", "reply"),
    [
        (LABELLED, "Gina: Thanks, that means a lot."),
        (LABELLED, "Here is more.\n[5 May, 2023] Jon: Good luck with it."),
        (LABELLED, "**Gina:** Thanks! I will."),
        (chat("小明：我开了一家店。", "小红：太好了。"), "小明：谢谢你。"),
        (chat("Bonjour.", "Salut.", names=("Zoé", "Luc")), "Zoé: Merci bien."),
        (PLAIN, "Assistant: Shall I look for one?"),
        (PLAIN, "Ann: What a day!\nBob: Quite.\nAnn: Yes."),
    ],
)
def test_a_reply_that_goes_on_with_the_chat_is_rejected_whatever_the_speakers_are_called(source, reply):
    with pytest.raises(BadSummaryError, match="continued"):
        accept(reply, source, cut_off=False, limit=500, count=count)


@pytest.mark.parametrize(
    ("source", "reply"),
    [
        (LABELLED, "Summary: Gina opened a store, and Jon lost his job."),
        (LABELLED, "**Gina:** opened a store.\n**Jon:** lost his job."),
        (LABELLED, "- Gina: opened a store.\n- Jon: lost his job."),
        (PLAIN, 'Goal: a store. The user asked "Where?" at the end.\nOpen: which street?'),
        (PLAIN, "User: wants a store.\nAssistant: advised renting."),
    ],
)
def test_a_summary_may_have_labels(source, reply):
    assert accept(reply, source, cut_off=False, limit=500, count=count) == reply


def test_a_reply_that_is_too_long_keeps_its_end():
    kept = accept(f"Oldest. {'A fresh sentence. ' * 20}Newest.", COUNTED, cut_off=False, limit=30, count=count)
    assert (kept[:7], kept[-7:], "left out" in kept) == ("Oldest.", "Newest.", True)
