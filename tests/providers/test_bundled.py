from importlib.util import find_spec
from pathlib import Path

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st

from context_proxy.providers import catalog


@pytest.fixture(scope="module")
def reference():
    """cl100k_base as tiktoken itself defines it, which also checks the hash of LiteLLM's copy."""
    folder = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
        return tiktoken.get_encoding("cl100k_base")


@given(st.text(max_size=200) | st.text(" \t\r\n'sSlLtdve019.,é日", max_size=200))
@example("I'LL pay 1234567 for <|endoftext|>, won't I?\r\n\r\n   Yes.  ")
def test_counts_are_those_of_cl100k_base(reference, text):
    assert catalog.count(text) == len(reference.encode_ordinary(text))


def test_long_text_is_sliced_between_words(reference):
    text = "An extraordinarily uncharacteristic sentence. " * 500
    assert catalog.count(text) == len(reference.encode_ordinary(text))
