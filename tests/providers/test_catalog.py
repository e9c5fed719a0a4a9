import re
from pathlib import Path

import pytest

import context_proxy
from tests.support.clients import MARKER, system, turns, user


@pytest.mark.parametrize("model", ["openai/gemini-2.5-pro", "openrouter/google/gemini-3-flash"])
def test_gemini_gets_the_summary_and_the_clients_rules_in_its_last_system_message(start, provider, model):
    start(model=model).client().send([system("Be kind."), system("Be brief."), *turns(30), user("Go on.")])
    assert [line.text.partition("\n\n" + MARKER)[:2] for line in provider.last.lines if line.role == "system"] == [
        ("Be kind.", ""),
        ("Be brief.", "\n\n" + MARKER),
    ]


def test_a_placement_in_the_settings_wins_over_the_familys(start, provider):
    client = start(model="openai/gemini-2.5-pro", summary={"placement": "system"}).client()
    client.send([system("Be brief."), *turns(30), user("Go on.")])
    assert provider.last.lines[1].text.startswith(MARKER)


def test_no_other_module_tells_providers_or_models_apart_by_name():
    comparison = re.compile(r"""\.provider (?:[!=]=|(?:not )?in [("'])|\w["'] (?:not )?in (?:\w+\.)?model\b""")
    sources = Path(context_proxy.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if comparison.search(path.read_text())] == []
