"""Leaves out the fields that a route's model cannot take, or refuses the request if it needs one of them.

What a model takes is LiteLLM's knowledge, and depends on values too: some models take a temperature, but only of 1. So
each field is put to LiteLLM by itself, in the form that it has in Chat Completions, through which every bridge leads.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cachetools import TTLCache

from context_proxy.errors import ProxyError
from context_proxy.providers.upstream import Target
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_text

Takes = Callable[[str, Any], bool]  # whether the model takes this value in this field of Chat Completions

# Without one of these the answer would be wrong, unless it has one of the values that ask for nothing.
_ESSENTIAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto",),
    "function_call": ("auto",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "stop": ([], ""),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "audio": (),
    "web_search_options": (),
}
_ORDINARY = frozenset(
    """
    temperature top_p presence_penalty frequency_penalty seed prediction parallel_tool_calls reasoning_effort thinking
    verbosity user safety_identifier service_tier store prompt_cache_key prompt_cache_retention
    """.split()  # noqa: SIM905
)
_REASONING = ("reasoning_effort", "thinking")
# These stand in for values that LiteLLM has yet to translate, or that are too large to be translated twice.
_ANY_TOOLS = [{"type": "function", "function": {"name": "any", "parameters": {"type": "object", "properties": {}}}}]
_ANY_SCHEMA = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object", "properties": {}}}}
_ANY_EFFORT = "high"  # the one level that every reasoning model has
_OPTIONS_THAT_MATTER = ("allowed_openai_params", "base_model", "api_version")
_MOST_ANSWERS = 4096
_ANSWER_SECONDS = 600  # an answer may rest on what a server said, or on a table that a host program changes


class UnsupportedFieldError(ProxyError):
    """The model cannot take a field that the answer depends on."""


class _Field(NamedTuple):
    path: str  # in the client's body, such as text.verbosity
    chat_name: str
    chat_value: Any


class FieldSupport:
    """Asks LiteLLM what a model takes. Each answer costs most of a millisecond, so it is kept."""

    def __init__(self) -> None:
        self._answers: TTLCache[int, bool] = TTLCache(_MOST_ANSWERS, _ANSWER_SECONDS)
        self._lock = threading.Lock()

    def of(self, litellm: Any, options: Object) -> Takes:
        """`options` are those of the call. The function may block, as LiteLLM asks some servers about their models."""
        provider, _, model = options["model"].partition("/")
        about = {name: value for name, value in options.items() if name in _OPTIONS_THAT_MATTER}
        about |= {"model": model.removeprefix("responses/"), "custom_llm_provider": provider, "drop_params": False}

        def takes(name: str, value: Any) -> bool:
            key = hash(jsonio.dumps([about, name, value], default=str))  # a client's value may be large
            with self._lock:
                answer = self._answers.get(key)
            if answer is None:
                answer = _is_accepted(litellm, {**about, name: value})
                with self._lock:
                    self._answers[key] = answer
            return answer

        return takes


def _is_accepted(litellm: Any, arguments: Object) -> bool:
    try:
        litellm.get_optional_params(**arguments)
    except Exception as error:  # noqa: BLE001 - the call itself reports a malformed value
        return not isinstance(error, litellm.UnsupportedParamsError)
    return True


def leave_out_unsupported(target: Target, protocol: str, body: Object, takes: Takes) -> list[str]:
    """Changes `body`, and returns the paths of the fields that it has lost."""
    left_out = []
    for field in list(_fields(protocol, body)):
        is_refused = target.refuses_reasoning and field.chat_name in _REASONING
        if not is_refused and takes(field.chat_name, field.chat_value):
            continue
        is_essential = field.chat_name in _ESSENTIAL and field.chat_value not in _ESSENTIAL[field.chat_name]
        if is_essential and not target.route.litellm_params.get("drop_params"):
            message = (
                f"The model of the route '{target.route.name}' does not support {field.path} as it was sent, and the "
                "answer would be wrong without it. Leave it out, or use another route."
            )
            raise UnsupportedFieldError(400, "cannot_bridge", message, param=field.path)
        _remove(body, field.path)
        left_out.append(field.path)
    return left_out


def _fields(protocol: str, body: Object) -> Iterator[_Field]:
    for name, value in body.items():
        if name == "tools" and value:
            yield _Field(name, name, _ANY_TOOLS)
        elif protocol == "chat":
            if name in _ORDINARY or name in _ESSENTIAL:
                yield _Field(name, name, value)
        elif name == "tool_choice":
            yield _Field(name, name, _choice_in_chat(value))
        elif name == "stop_sequences":
            yield _Field(name, "stop", value)
        elif name == "output_format":
            yield _Field(name, "response_format", _ANY_SCHEMA)
        elif name in ("thinking", "reasoning"):
            yield _Field(name, "reasoning_effort", as_object(value).get("effort") or _ANY_EFFORT)
        elif name in ("text", "output_config"):
            yield from _output_fields(name, as_object(value))
        elif name in _ORDINARY:
            yield _Field(name, name, value)


def _output_fields(name: str, settings: Object) -> Iterator[_Field]:
    if settings.get("verbosity"):
        yield _Field(f"{name}.verbosity", "verbosity", settings["verbosity"])
    if settings.get("effort"):
        yield _Field(f"{name}.effort", "reasoning_effort", _ANY_EFFORT)
    kind = as_text(as_object(settings.get("format")).get("type"))
    if kind:
        yield _Field(f"{name}.format", "response_format", _ANY_SCHEMA if kind == "json_schema" else {"type": kind})


def _choice_in_chat(choice: Any) -> str:
    kind = as_text(as_object(choice).get("type") or choice)
    return kind if kind in ("auto", "none") else "required"


def _remove(body: Object, path: str) -> None:
    name, _, inner = path.partition(".")
    if inner:
        del body[name][inner]
    if not inner or not body[name]:
        del body[name]
