import json

from context_proxy.protocols.clip import Clip, shorten_arguments, shorten_content
from context_proxy.text.plain import clip

LONG = "Many words. " * 200


def text(words):
    return {"type": "text", "text": words}


def test_only_the_long_texts_share_the_room():
    shortened = shorten_content([text("Compare:"), text(LONG), text(LONG)], Clip(600))
    assert shortened == [text("Compare:"), text(clip(LONG, 300)), text(clip(LONG, 300))]


def test_an_image_gives_way_once_it_costs_more_than_the_text_that_may_stay():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    assert shorten_content([image], Clip(4000)) == [image]
    assert shorten_content([image], Clip(400), text_type="input_text") == [
        {"type": "input_text", "text": "[image left out]"}
    ]


def test_arguments_are_cut_inside_their_strings():
    shortened = shorten_arguments(json.dumps({"path": "a.py", "body": LONG}), Clip(100))
    assert json.loads(shortened) == {"path": "a.py", "body": clip(LONG, 100)}


def test_arguments_made_of_many_small_values_are_still_a_short_object():
    shortened = shorten_arguments(json.dumps({"numbers": list(range(2000))}), Clip(100))
    assert list(json.loads(shortened)) == ["shortened_arguments"]
    assert len(shortened) < 200
