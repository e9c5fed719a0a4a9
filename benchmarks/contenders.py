"""The proxy and its peers. Each sends a history to the same mock provider, which records what arrives."""

import json
import os
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import orjson

from testbed.process import ProxyProcess
from testbed.prompts import Object, lines_of
from testbed.provider import Provider
from testbed.replies import Say
from testbed.seen import Seen

Send = Callable[[str, list[Object]], None]
"""Sends a conversation's history so far."""
Shrink = Callable[[str, list[Object]], list[Object]]
PEER_SUMMARY_TOKENS = 300


def filler(seen: Seen) -> Say:
    """As long as the request allows, and holding nothing of the transcript, so that it cannot pass for recall."""
    return Say(" ".join(["Some things were said."] * max(1, min(seen.max_tokens, seen.tokens // 3) // 5)))


def post(url: str, body: Object, headers: Mapping[str, str] | None = None, path: str = "chat/completions") -> Any:
    data, named = json.dumps(body).encode(), {"content-type": "application/json", **(headers or {})}
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{url}/{path}", data, named)) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{url} answered {error.code}: {error.read().decode()[:300]}") from None


@contextmanager
def running(routes: list[Object], store: str | None = None) -> Iterator[str]:
    settings = {"routes": routes, **({"store": store} if store else {})}
    with tempfile.TemporaryDirectory() as folder, ProxyProcess(Path(folder), settings) as process:
        yield f"{process.url}/v1"


@contextmanager
def proxy(provider: Provider, route: Object, store: str | None = None) -> Iterator[Send]:
    """Under `recall.scope: user`, conversations whose names agree up to a slash are one user's."""
    upstream = {"api_base": provider.url, "api_key": ""}
    run = os.urandom(4).hex()
    routes = [
        {"name": "chat", **upstream, **route},
        {"name": "embedder", **upstream},
        {"name": "key-writer", **upstream, "context_window": provider.window},
    ]
    with running(routes, store) as url:

        def send(name: str, messages: list[Object]) -> None:
            user, slash, _ = name.partition("/")
            headers = {"X-Conversation-Id": name + run} | ({"X-User-Id": user + run} if slash else {})
            post(url, {"model": "chat", "messages": messages}, headers)

        yield send


def peers(provider: Provider, budget: int, keep: int) -> dict[str, Send]:
    """`keep` is how many tokens LangChain leaves when it summarises."""

    def sending(shrink: Shrink) -> Send:
        return lambda name, messages: post(provider.url, {"model": "chat", "messages": shrink(name, messages)})

    return {
        "Truncation": sending(lambda _, messages: _truncate(messages, budget)),
        "LiteLLM trim_messages": sending(_trimmer(budget)),
        "LangChain SummarizationMiddleware": sending(_LangChain(provider, budget, keep).shrink),
    }


def _tokens(messages: list[Object]) -> int:
    return sum(line.tokens for line in lines_of("chat", {"messages": messages}))


def _truncate(messages: list[Object], budget: int) -> list[Object]:
    start = len(messages) - 1
    budget -= _tokens(messages[start:])
    while start and (budget := budget - _tokens(messages[start - 1 : start])) >= 0:
        start -= 1
    while messages[start]["role"] == "tool" and start < len(messages) - 1:
        start += 1
    return messages[start:]


def _trimmer(budget: int) -> Shrink:
    os.environ.update(LITELLM_MODE="PRODUCTION", LITELLM_LOCAL_MODEL_COST_MAP="True")
    from litellm import utils

    # It counts all that it keeps again for each message, which is very slow. Its count is a sum, so it can be cached.
    whole, base = utils.get_token_count, utils.get_token_count([], "gpt-4")
    each = cache(lambda spelt: whole([json.loads(spelt)], "gpt-4") - base)
    utils.get_token_count = lambda messages, *_, **__: base + sum(each(orjson.dumps(message)) for message in messages)
    return lambda _, messages: list(
        utils.trim_messages(_truncate(messages, budget * 11 // 10), "gpt-4", max_tokens=budget)
    )


class _LangChain:
    """The middleware rewrites an agent's state, so that state is kept here from one request to the next."""

    def __init__(self, provider: Provider, budget: int, keep: int) -> None:
        from langchain.agents.middleware import SummarizationMiddleware
        from langchain_core.language_models import SimpleChatModel
        from langchain_core.messages import convert_to_openai_messages

        class Summariser(SimpleChatModel):  # type: ignore[misc]
            @property
            def _llm_type(self) -> str:
                return "mock"

            def _call(self, messages: list[Any], *_: Any, **__: Any) -> str:
                body = {"model": "summariser", "messages": convert_to_openai_messages(messages)}
                return str(
                    post(provider.url, {**body, "max_tokens": PEER_SUMMARY_TOKENS})["choices"][0]["message"]["content"]
                )

        self._middleware: Any = SummarizationMiddleware(
            Summariser(),
            trigger=("tokens", budget),
            keep=("tokens", keep),
            token_counter=lambda messages: _tokens(convert_to_openai_messages(list(messages))),
        )
        self._history: list[Object] = []
        self._state: list[Any] = []

    def shrink(self, _: str, messages: list[Object]) -> list[Object]:
        from langchain_core.messages import convert_to_messages, convert_to_openai_messages

        if messages[: len(self._history)] != self._history:
            self._history, self._state = [], []
        self._state += convert_to_messages(messages[len(self._history) :])
        self._history = messages
        if update := self._middleware.before_model({"messages": self._state}, None):
            self._state = update["messages"][1:]  # the first one is the order to remove the old state
        return list(convert_to_openai_messages(self._state))
