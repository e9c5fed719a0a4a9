"""Which providers a program would call, and how to point it at the proxy without changing its files.

A program's key must reach only the provider that it was meant for, and a model's name does not say which that is: a
gateway serves Claude under OpenAI's protocol. So each provider gets an address of its own on the proxy.
"""

import json
import subprocess
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from context_proxy.errors import UsageError
from context_proxy.providers.catalog import OPENAI_BASE
from context_proxy.text.jsonio import Object, as_object

_ANTHROPIC_BASE = "https://api.anthropic.com"
_CHATGPT_BASE = "https://chatgpt.com/backend-api/codex"
_CLAUDE_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_CLAUDE_PROJECT_SETTINGS = (Path(".claude/settings.json"), Path(".claude/settings.local.json"))
# OpenCode names the package that speaks to each provider. These two are the defaults of its built-in providers.
_OPENCODE_PACKAGES = {"anthropic": "@ai-sdk/anthropic", "openai": "@ai-sdk/openai"}
_OPENCODE_PROTOCOLS = {
    "@ai-sdk/anthropic": "messages",
    "@ai-sdk/openai": "responses",
    "@ai-sdk/openai-compatible": "chat",
}
_QUESTION_SECONDS = 60


class Upstream(NamedTuple):
    api_base: str
    protocols: tuple[str, ...]


class Launch(NamedTuple):
    command: Sequence[str]
    environment: Mapping[str, str]


AddressFor = Callable[[Upstream], str]
"""Gives the proxy's address for a provider, without /v1."""


def point_at_proxy(launch: Launch, address_for: AddressFor) -> Launch:
    """Each function below gives the command to run, and only the variables that change."""
    agents = {"claude": _claude, "codex": _codex, "opencode": _opencode}
    point = agents.get(Path(launch.command[0]).name, _any_program)
    command, changes = point(launch, address_for)
    return Launch(command, {**launch.environment, **changes, **_past_http_proxy(launch.environment)})


def _anthropic(environment: Mapping[str, str]) -> Upstream:
    return Upstream(environment.get("ANTHROPIC_BASE_URL") or _ANTHROPIC_BASE, ("messages",))


def _openai_base(environment: Mapping[str, str]) -> str:
    return environment.get("OPENAI_BASE_URL") or environment.get("OPENAI_API_BASE") or OPENAI_BASE


def _any_program(launch: Launch, address_for: AddressFor) -> Launch:
    command, environment = launch
    openai = address_for(Upstream(_openai_base(environment), ("chat", "responses"))) + "/v1"
    changes = {"OPENAI_BASE_URL": openai, "ANTHROPIC_BASE_URL": address_for(_anthropic(environment))}
    if "OPENAI_API_BASE" in environment:  # the older name, which some libraries prefer
        changes["OPENAI_API_BASE"] = openai
    return Launch(command, changes)


def _claude(launch: Launch, address_for: AddressFor) -> Launch:
    """The `env` of Claude Code's settings files overrides its environment, and --settings overrides the files."""
    (program, *arguments), environment = launch
    user_file = Path(environment.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude") / "settings.json"
    from_file = _claude_variables(user_file)
    effective = {**environment, **from_file}
    for name in _CLAUDE_CLOUDS:
        if str(effective.get(name, "")).lower() in ("1", "true"):
            raise UsageError(f"With {name} set, Claude Code would not call the proxy. Unset it.")
    for path in _CLAUDE_PROJECT_SETTINGS:
        # Whether to trust a project's folder with the key is for Claude Code to ask, so its address is not taken over.
        if path.resolve() != user_file.resolve() and "ANTHROPIC_BASE_URL" in _claude_variables(path):
            raise UsageError(
                f"{path} sets ANTHROPIC_BASE_URL, so Claude Code would not call the proxy. "
                "Set it in the environment instead."
            )
    changes = {"ANTHROPIC_BASE_URL": address_for(_anthropic(effective))}
    if "ANTHROPIC_BASE_URL" in from_file:
        arguments = ["--settings", json.dumps({"env": changes}), *arguments]
    return Launch([program, *arguments], changes)


def _claude_variables(settings_file: Path) -> Object:
    return as_object(_read(settings_file, json.loads).get("env"))


def _codex(launch: Launch, address_for: AddressFor) -> Launch:
    """Only the address of the chosen provider changes, so that its login and its list of sessions stay as they are."""
    command, environment = launch
    home = Path(environment.get("CODEX_HOME") or Path.home() / ".codex")
    settings = _flattened(_read(home / "config.toml", tomllib.loads))
    for _, profile in _option_values(command, "-p", "--profile"):
        settings |= _flattened(_read(home / f"{profile}.config.toml", tomllib.loads))
    # The last -c wins, and any after a subcommand hide those before it. So the proxy's goes right after the user's.
    position = 1
    for end, override in _option_values(command, "-c", "--config"):
        settings |= _codex_override(override)
        position = end

    provider = settings.get("model_provider", "openai")
    key = "openai_base_url" if provider == "openai" else f"model_providers.{provider}.base_url"
    api_base = settings.get(key)
    if not api_base and provider != "openai":
        raise UsageError(f"Codex's provider '{provider}' has no base_url in {home / 'config.toml'}. Give it one.")
    if not api_base:
        api_base = environment.get("OPENAI_BASE_URL") or _codex_default_base(launch)
    address = address_for(Upstream(api_base, ("responses",)))
    flags = ["-c", f'{key}="{address}/v1"']
    flags += ["-c", "features.enable_request_compression=false"]  # the proxy reads no zstd
    return Launch([*command[:position], *flags, *command[position:]], {})


def _codex_default_base(launch: Launch) -> str:
    if launch.environment.get("CODEX_API_KEY"):
        return OPENAI_BASE
    status = _ask(launch, "login", "status")
    return _CHATGPT_BASE if "using ChatGPT" in status.stdout + status.stderr else OPENAI_BASE


def _codex_override(override: str) -> Object:
    """Codex reads the value as TOML, and failing that as a bare string."""
    key, _, value = override.partition("=")
    try:
        return _flattened({key.strip(): tomllib.loads(f"value = {value}")["value"]})
    except tomllib.TOMLDecodeError:
        return {key.strip(): value.strip()}


def _opencode(launch: Launch, address_for: AddressFor) -> Launch:
    """Naming a provider in the inline settings would enable it, and might change the default model. So only those
    that already have an address are named there, and the two built-in ones are reached through their variables."""
    command, environment = launch
    answer = _ask(launch, "debug", "config")  # it merges many files, which may hold comments and variables
    try:
        providers = as_object(as_object(json.loads(answer.stdout)).get("provider"))
    except ValueError:
        raise UsageError(f"`{command[0]} debug config` did not give its settings. {answer.stderr.strip()}") from None
    try:
        inline = as_object(json.loads(environment.get("OPENCODE_CONFIG_CONTENT") or "{}"))
    except ValueError:
        raise UsageError("OPENCODE_CONFIG_CONTENT must be plain JSON, since the proxy's address joins it.") from None

    for name, provider in providers.items():
        api_base = as_object(provider.get("options")).get("baseURL")
        package = provider.get("npm") or _OPENCODE_PACKAGES.get(name, "@ai-sdk/openai-compatible")
        if api_base and package in _OPENCODE_PROTOCOLS:
            options = inline.setdefault("provider", {}).setdefault(name, {}).setdefault("options", {})
            options["baseURL"] = address_for(Upstream(api_base, (_OPENCODE_PROTOCOLS[package],))) + "/v1"
    changes = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(inline),
        "OPENAI_BASE_URL": address_for(Upstream(_openai_base(environment), ("responses", "chat"))) + "/v1",
        "ANTHROPIC_BASE_URL": address_for(_anthropic(environment)) + "/v1",
    }
    return Launch(command, changes)


def _past_http_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """A company's HTTP proxy cannot reach this machine's loopback."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        return {}
    hosts = environment.get("no_proxy") or environment.get("NO_PROXY")
    if hosts == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{hosts},127.0.0.1" if hosts else "127.0.0.1")


def _ask(launch: Launch, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [launch.command[0], *arguments]
    try:
        return subprocess.run(
            command,
            env=launch.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_QUESTION_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"Cannot ask `{' '.join(command)}` which provider it calls: {error}") from None


def _read(path: Path, parse: Callable[[str], Any]) -> Object:
    try:
        text = path.read_text(encoding="utf-8")
        return as_object(parse(text)) if text.strip() else {}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}, which may name the program's provider: {error}") from None


def _flattened(table: Object) -> Object:
    """Nested tables as one, with dotted keys."""
    flat = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{inner_key}": inner for inner_key, inner in _flattened(value).items()})
        else:
            flat[key] = value
    return flat


def _option_values(command: Sequence[str], short: str, long: str) -> list[tuple[int, str]]:
    """Each value of an option, with the index of the argument that follows it."""
    found = []
    for index, argument in enumerate(command):
        if argument == "--":
            break
        if argument in (short, long) and index + 1 < len(command):
            found.append((index + 2, command[index + 1]))
        elif argument.startswith(f"{long}="):
            found.append((index + 1, argument.partition("=")[2]))
        elif argument.startswith(short) and argument != short:
            found.append((index + 1, argument.removeprefix(short).removeprefix("=")))
    return found
