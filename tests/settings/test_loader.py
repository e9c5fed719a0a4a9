import copy
from types import MappingProxyType

import pytest

from context_proxy.cli.reload import check_exposure
from context_proxy.errors import ProxyError, UsageError
from context_proxy.planning.budget import Window
from context_proxy.providers.routes import Providers, load_settings
from context_proxy.settings.schema import Settings, searcher

PLAIN = "routes:\n  - name: chat\n    model: openai/gpt-4o\n    context_window: 128000\n    api_key: ${KEY}\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "proxy.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(tmp_path / "proxy.yaml", {"KEY": "secret-value", "EMPTY": ""})

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        ("\ufeff" + PLAIN.replace("\n", "\r\n")).encode("utf-16-be"),
        *(PLAIN.replace("128000", number) for number in ("128k", "128K", "128,000", "128_000", '"128000"', "0.128m")),
        PLAIN.replace("${KEY}", "${UNSET:-secret-value}"),
        PLAIN + "    summary:\n    fallbacks: null\n",
        PLAIN.replace("    model", "    <<: {context_window: 1k}\n    model"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(load, text):
    assert load(text) == load(PLAIN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            PLAIN.replace("context_window", "context_windw"),
            r":4: routes\[0\].context_windw: .*Did you mean 'context_window'",
        ),
        (PLAIN + "    base_url: http://x\n", r":6: .*Did you mean 'api_base'"),
        (PLAIN + "    max_messages: 50\n", r":6: .*belongs at routes.compression.max_messages"),
        (PLAIN + "    model: other\n", r":6: .*duplicate key: it is also on line 3"),
        (PLAIN.replace("KEY", "UNSET"), r":5: .*UNSET is not set"),
        (PLAIN.replace("KEY", "EMPTY"), r":5: .*EMPTY is empty"),
        (PLAIN.replace("${KEY}", "$KEY"), r':5: .*write "\$\{KEY\}"'),
        (PLAIN.replace("    model", "\tmodel"), r":3: not valid YAML .*'\\t'"),
        (PLAIN.replace("name: chat", "name: *"), r":2: not valid YAML .*alias"),
        (PLAIN.replace("128000", "lots"), r":4: .*like 8192, 8k or 128,000"),
        (PLAIN.replace("128000", "128.000"), r":4: .*whole number"),
        (PLAIN + "    compression: {compress_to: 50}\n", r":6: .*less than or equal to 1"),
        (PLAIN + "    summary: {prompt: Summarise}\n", r":6: .*\{transcript\}"),
        (PLAIN + "    pin: {patterns: ['(RULES']}\n", r":6: .*not a valid regular expression"),
        (PLAIN + "    pin: {patterns: 'RULES|'}\n", r":6: .*would pin every message"),
        (PLAIN + "    recall: {notes_route: chta}\n", r":6: .*notes_route: no route is named 'chta'"),
        (PLAIN + "    summary: {route: none}\n  - name: none\n", r":6: .*Rename the route"),
        (PLAIN + "    recall: {query_route: chta}\n", r":6: .*query_route: no route is named 'chta'"),
        (PLAIN + "    fallbacks: [chta]\n  - name: '*'\n", r":6: .*Did you mean 'chat'"),
        (PLAIN + "    api_base: localhost:8080\n", r":6: .*http://"),
        (PLAIN + "  - name: chat\n", r":6: .*already named"),
        (
            "defaults:\n  history: sometimes\n" + PLAIN,
            r"^\S+:2: defaults.history: it must be 'auto', 'full', 'append' or 'window'.$",
        ),
        ("store: mysql://user:secret-value@host\n", r":1: store: it must be sqlite"),
        ("auth: {keys: [{name: a, key: '${KEY}'}], admin_key: '${KEY}'}", "already in use"),
        ("auth:\n  admin_key:\n", r":1: auth: .*no key"),
        (PLAIN.replace("openai/gpt-4o", "mystery"), r":3: routes\[0\].model: No provider is known"),
        (PLAIN.replace("model: ", "model:\xa0"), ":4: not valid YAML"),
        (f"```yaml\n{PLAIN}```", ":1: not valid YAML .*'`'"),
        (PLAIN.replace("${KEY}", "*secret-value"), ":5: .*undefined alias"),
        (PLAIN.replace("${KEY}", "!secret-value"), ":5: .*tags are not supported"),
        (PLAIN.replace("${KEY}", '"secret-value'), "quoted scalar on line 5"),
        ("routes: [{name: a, api_key:secret-value}]", r":1: routes\[0\].api_key:...: unknown setting"),
        ("routes: [{name: a, api_key secret-value}]", ":1: .*unknown setting"),
        (PLAIN.replace("chat", "“chat”"), ":2: .*curly quotes"),
        (PLAIN.encode("utf-16-le"), r"proxy.yaml: character 2 is U\+0000.*UTF-8"),
        (PLAIN.encode("utf-16") + b"#", "proxy.yaml:6: .*not UTF-16"),
        ("routes: []", "at least 1"),
        ("- name: chat", "mapping"),
        ("routes: &a [*a]", "alias"),
        (PLAIN.encode() + b"# caf\xe9", ":6: .*UTF-8"),
    ],
)
def test_a_wrong_setting_is_named_with_its_line_and_fix(load, text, message):
    with pytest.raises(UsageError, match=message) as raised:
        load(text)
    assert "secret-value" not in str(raised.value)


def test_defaults_merge_into_routes_and_names_stay_text(load):
    first, second = load(
        "defaults: {model: gpt-4o, compression: {max_tokens: 8k, compress_to: 0.4}, litellm_params: {a: 1}}\n"
        "routes:\n- {name: 4.10, compression: {compress_to: 1}}\n- {name: no, compression: {max_tokens: null}}\n"
    ).routes
    assert (first.name, first.compression.max_tokens, first.compression.compress_to) == ("4.10", 8000, 1)
    assert (second.name, second.compression.max_tokens, second.litellm_params) == ("no", None, {"a": 1})


def test_a_mapping_gives_the_same_settings_as_a_file_and_is_left_unchanged(load):
    data = {
        "defaults": {"model": "gpt-4o", "api_key": "${KEY}", "compression": {"max_tokens": 8000, "compress_to": 0.4}},
        "routes": (
            {"name": "a", "context_window": "4k", "cache_breakpoints": False, "litellm_params": {"n": 1, "m": None}},
            {"name": "b", "compression": {"max_tokens": None}, "fallbacks": ["${UNSET:-a}"]},
        ),
    }
    original = copy.deepcopy(data)
    settings = load_settings(MappingProxyType(data), {"KEY": "secret-value"})
    assert settings == load(
        "defaults: {model: gpt-4o, api_key: '${KEY}', compression: {max_tokens: 8k, compress_to: 0.4}}\n"
        "routes:\n"
        "- {name: a, context_window: 4000, cache_breakpoints: false, litellm_params: {n: 1, m: null}}\n"
        "- {name: b, compression: {max_tokens: null}, fallbacks: a}\n"
    )
    assert [route.compression.max_tokens for route in settings.routes] == [8000, None]
    assert data == original


def test_an_empty_mapping_does_not_read_the_default_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "proxy.yaml").write_text("retention_days: 3")
    assert load_settings(None).retention_days == 3
    assert load_settings({}).retention_days is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            {"routes": [{"name": "gpt-4o", "context_windw": 4000}]},
            r"^routes\[0\].context_windw: unknown setting. Did you mean 'context_window'\?$",
        ),
        (
            {"defaults": {"history": "sometimes"}},
            r"^defaults.history: it must be 'auto', 'full', 'append' or 'window'.$",
        ),
        ({"defaults": {"api_key": "${UNSET}"}}, r"^defaults.api_key: the environment variable UNSET is not set"),
        ({"routes": [{"name": "mystery"}]}, r"^routes\[0\].model: No provider is known"),
        ({"auth": {"admin_key": None}}, r"^auth: it holds no key"),
    ],
)
def test_a_wrong_setting_in_a_mapping_is_named_by_its_path(data, message):
    with pytest.raises(UsageError, match=message):
        load_settings(data, {})


def resolve(name, routes=({"name": "*"},), **environment):
    return Providers(Settings(routes=routes).routes, environment).resolve(name)


def test_with_no_file_any_litellm_name_works_with_its_usual_key():
    mini = resolve("gpt-4o-mini", OPENAI_API_KEY="k")
    assert (mini.api_base, mini.api_key, mini.profile.window) == ("https://api.openai.com/v1", "k", Window(128_000))
    assert mini.relays("responses")
    claude = resolve("claude-sonnet-4-5", ANTHROPIC_API_KEY="a", OPENAI_API_KEY="k")
    assert (claude.api_key, claude.relays("messages"), claude.relays("chat")) == ("a", True, False)
    gemini = resolve("gemini/gemini-2.5-flash")
    assert (gemini.direct, gemini.profile.window.input_only) == (False, True)
    assert resolve("ollama_chat/llama3").provider == "ollama_chat"
    with pytest.raises(ProxyError, match="provider/model"):
        resolve("mystery")


def test_an_exact_name_wins_then_the_first_glob():
    routes = [
        {"name": "my-*", "model": "groq/*"},
        {"name": "*", "model": "xai/any"},
        {"name": "my-own", "model": "openai/o"},
    ]
    targets = [resolve(name, routes) for name in ("my-own", "my-x", "z")]
    assert [(target.provider, target.model) for target in targets] == [("openai", "o"), ("groq", "x"), ("xai", "any")]
    assert [target.litellm_model for target in targets] == ["openai/o", "groq/x", "xai/any"]
    assert resolve("gpt-4o").litellm_model == "gpt-4o"


@pytest.mark.parametrize(
    ("more", "refused"),
    [
        ({}, True),
        ({"auth": {"admin_key": "k"}}, False),
        ({"server": {"host": "0.0.0.0", "allow_unauthenticated": True}}, False),
        ({"server": {"host": "::1"}}, False),
        ({"routes": [{"name": "*", "forward_key": True}]}, False),
        ({"routes": [{"name": "local", "api_base": "http://llm:8080/v1"}]}, False),
    ],
)
def test_it_refuses_to_offer_provider_keys_to_the_network(monkeypatch, more, refused):
    monkeypatch.setenv("GROQ_API_KEY", "k")
    try:
        check_exposure(Settings.model_validate({"server": {"host": "0.0.0.0"}, **more}))
        message = ""
    except UsageError as error:
        message = str(error)
    assert ("--allow-unauthenticated" in message) == refused


def test_a_pattern_that_could_backtrack_takes_linear_time_or_is_refused():
    assert not searcher(r"^(\w+\s?)+: RULES\Z")("please " * 5000 + "\ud83d")
    assert searcher(r"(?i)\A\<rules\>.*\Z")("<RULES> Be brief.")
    with pytest.raises(UsageError, match="look-around"):
        load_settings({"defaults": {"pin": {"patterns": ["(?<=a)b"]}}})
