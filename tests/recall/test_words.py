"""Terms, keywords and the other forms of a word, by what an index then finds."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.recall.word_search import WordIndex
from context_proxy.recall.words import keywords_of, matching_words

OTHER_FORMS = {
    "Russian case": ("Ключ от гаража потерян", "Где гараж?"),
    "Russian, both inflected": ("Моей кошке десять лет", "Что с кошкой?"),
    "Ukrainian": ("Ми купили квартиру", "Скільки коштує квартира?"),
    "German umlaut": ("Die Bücher liegen oben", "Wo steht ein Buch?"),
    "German participle": ("Alles wurde bestellt", "Welche Bestellung?"),
    "German compound in the text": ("Das Krankenhaus hat zu", "Welches Haus?"),
    "German compound in the question": ("Der Schlüssel fehlt", "Wessen Autoschlüssel?"),
    "German ß": ("Fußball am Montag", "Wann FUSSBALL?"),
    "German ue": ("Herr Müller kam", "Wer heißt Mueller?"),
    "Dutch": ("De fietsen staan buiten", "Welke fiets?"),
    "Swedish": ("Bilen är röd", "Vilken bil?"),
    "French plural": ("Les chevaux sont noirs", "Quel cheval?"),
    "French article": ("J'ai vendu l'appartement", "Quel appartement?"),
    "Spanish": ("Compré dos perros", "¿Cómo se llama tu perro?"),
    "Italian": ("Ho letto tre libri", "Quale libro?"),
    "Portuguese": ("As reuniões são amanhã", "Qual reunião?"),
    "Polish": ("Mieszkam w Warszawie", "Gdzie leży Warszawa?"),
    "Czech": ("Koupil jsem knihu", "Kde leží kniha?"),
    "Finnish": ("Asun talossa", "Missä talo?"),
    "Hungarian": ("A házban lakom", "Hol van ház?"),
    "Turkish": ("Arabamın plakası değişti", "Arabası nerede?"),
    "Turkish capitals": ("ISPARTA ve İzmir", "ısparta nasıl?"),
    "Indonesian": ("Saya membeli sepeda", "Apa yang dibeli?"),
    "Greek": ("Το φαγητό του σκύλου", "Πού είναι ο σκύλος;"),
    "Arabic article": ("اشتريت السيارة أمس", "أين سيارتي؟"),
    "Arabic preposition and vowels": ("ذهبت بِالقِطار", "متى قطار؟"),
    "Hebrew": ("גרתי בבית ישן", "איפה הבית?"),
    "Hebrew plural": ("קניתי ספרים", "איזה ספר?"),
    "Hindi": ("लड़कों ने खाया", "लड़का कौन?"),
    "Bengali": ("কুকুরের নাম টম", "কুকুর কোথায়?"),
    "Korean particle": ("집에 갔어요", "집은 어디?"),
    "full-width letters": ("ＰＯＲＴ ９０", "Which port?"),
    "English derivation": ("The painter came", "Who did the painting?"),
    "English compound": ("I took up kickboxing", "What about boxing?"),
}


def found(texts, question):
    index = WordIndex()
    index.add(texts)
    scores = index.search(keywords_of(question)).scores
    return [texts[row] for row in sorted(scores, key=scores.get, reverse=True)]


@pytest.mark.parametrize("case", OTHER_FORMS)
def test_another_form_of_a_word_is_found_among_all_the_other_languages(case):
    text, question = OTHER_FORMS[case]
    assert found([text for text, _ in OTHER_FORMS.values()], question)[:1] == [text]
    assert matching_words(question, text)


def test_the_word_itself_comes_before_another_form_of_it():
    assert found(["Die Kinder schlafen", "Ein Kind schläft"], "Wessen Kind?")[0] == "Ein Kind schläft"


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("Take care.", "What about the car?"),
        ("The train is late.", "rain forecast"),
        ("A photo of my thesis.", "Explain photosynthesis."),
        ("Go away.", "Is there a way?"),
    ],
)
def test_words_that_only_look_alike_are_not_found(text, question):
    assert found([text], question) == matching_words(question, text) == []


SPELLINGS = [
    "maxRetryDelay",
    "max_retry_delay",
    "MAX_RETRY_DELAY",
    "MaxRetryDelay",
    "max-retry-delay",
    "max retry delay",
]


@pytest.mark.parametrize("written", SPELLINGS)
@pytest.mark.parametrize("asked", SPELLINGS)
def test_an_identifier_is_found_in_any_spelling(written, asked):
    texts = [f"Set {written} to 9.", "Set the delay to 8.", "Set nothing."]
    assert found(texts, f"What is {asked}?") == texts[:2]


@pytest.mark.parametrize("asked", ["HTTPServerPort", "the http server port"])
def test_a_whole_identifier_comes_before_its_words_in_prose(asked):
    texts = ["Port, server, HTTP.", "We read http_server_port from the settings file at the start.", "Other."]
    assert found(texts, f"What is {asked}?")[0] == texts[1]


def test_the_folders_of_a_path_count_for_less_than_one_word():
    texts = ["/opt/shop/src/api/users.py", "The coupons expire after a month or so.", "Other.", "More."]
    assert found(texts, "coupons in /opt/shop/src/api/cart.rs")[0] == texts[1]


def test_may_is_a_month_within_a_sentence():
    assert found(["We met in May.", "We met in June."], "Who came in May?") == ["We met in May."]
    assert found(["We met in May."], "May I?") == []


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(st.characters() | st.sampled_from('"*_/\\. \0\ud800aB')))
def test_any_text_can_be_indexed_and_finds_itself(text):
    assert found([text], text) == ([text] if keywords_of(text).words else [])


def test_an_index_built_at_once_finds_the_same_forms_as_one_that_grew():
    texts = ["versich" + "".join(ending) for ending in product("bcdfgklmnp", repeat=3)][::-1]
    grown = WordIndex()
    for start in range(0, len(texts), 50):
        grown.add(texts[start : start + 50])
    rows = grown.search(keywords_of("versich")).scores
    assert rows
    assert {texts[row] for row in rows} == set(found(texts, "versich"))
