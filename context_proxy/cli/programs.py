"""Which providers a program would call, and how to point it at the proxy without changing its files.

A program's key must reach only the provider that it was meant for, and a model's name does not say which that is: a
gateway serves Claude under OpenAI's protocol. So each provider gets an address of its own on the proxy.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from context_proxy.errors import UsageError
from context_proxy.providers.catalog import OPENAI_BASE
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_ANTHROPIC_BASE = "https://api.anthropic.com"
_CHATGPT_BASE = "https://chatgpt.com/backend-api/codex"
_CLAUDE_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
_CLAUDE_MANAGED_SETTINGS = (
    Path("/etc/claude-code/managed-settings.json"),
    Path("/Library/Application Support/ClaudeCode/managed-settings.json"),
)
_CLAUDE_PROJECT_SETTINGS = (Path(".claude/settings.json"), Path(".claude/settings.local.json"))
# OpenCode names the package that speaks to each provider. These two are the defaults of its built-in providers.
_OPENCODE_PACKAGES = {"anthropic": "@ai-sdk/anthropic", "openai": "@ai-sdk/openai"}
_OPENCODE_PROTOCOLS = {
    "@ai-sdk/anthropic": "messages",
    "@ai-sdk/openai": "responses",
    "@ai-sdk/openai-compatible": "chat",
}
_LAUNCHERS = ("npx", "bunx", "pnpx", "npm", "pnpm", "yarn", "bun", "env")
_LAUNCHED_AGENT = re.compile(r"(?:.*/)?(claude|codex|opencode)(?:-code|-ai)?(?:@[^/]*)?")
_OTHER_PROTOCOLS = ("gemini", "cursor-agent")  # agents that speak only to their makers, in ways of their own
_QUESTION_SECONDS = 60

V1_ALIAS = "/api-base"  # serves as /v1 does, for a program that must not see that in its address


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
    name = Path(command[0]).name
    if name in _OTHER_PROTOCOLS:
        _warn(f"{name} speaks none of the proxy's protocols, so its requests will go past the proxy.")
    if name in _LAUNCHERS and (agent := next(filter(None, map(_LAUNCHED_AGENT.fullmatch, command[1:])), None)):
        _warn(f"Started by {name}, {agent[1]} may go past the proxy. Install it, and run it by its own name.")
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
    # Whether to trust a project's folder with the key is for Claude Code to ask, so its address is not taken over.
    files = [
        path for path in (*_CLAUDE_PROJECT_SETTINGS, *_CLAUDE_MANAGED_SETTINGS) if path.resolve() != user_file.resolve()
    ]
    overrides = {str(path): _claude_variables(path) for path in files}
    for _, given in _option_values(launch.command, None, "--settings"):
        overrides["--settings"] = _claude_variables(given if given.lstrip().startswith("{") else Path(given))
    for source, variables in overrides.items():
        if "ANTHROPIC_BASE_URL" in variables:
            raise UsageError(
                f"{source} sets ANTHROPIC_BASE_URL, so Claude Code would not call the proxy. "
                "Set it in the environment instead."
            )
    if "--settings" in overrides and "ANTHROPIC_BASE_URL" in from_file:
        raise UsageError(
            f"{user_file} sets ANTHROPIC_BASE_URL, and your --settings would replace those that override it, so "
            "Claude Code would not call the proxy. Set it in the environment instead."
        )
    in_force = ChainMap(*reversed(overrides.values()), effective)
    for name in (f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLAUDE_CLOUDS):
        if str(in_force.get(name, "")).lower() in ("1", "true", "yes", "on"):
            raise UsageError(f"With {name} set, Claude Code would not call the proxy. Unset it.")

    changes = {"ANTHROPIC_BASE_URL": address_for(_anthropic(effective))}
    if "ANTHROPIC_BASE_URL" in from_file:
        arguments = ["--settings", json.dumps({"env": changes}), *arguments]
    if not effective.get("ANTHROPIC_BASE_URL") and "ENABLE_TOOL_SEARCH" not in effective:
        changes["ENABLE_TOOL_SEARCH"] = "true"  # its default, which some versions drop at any address but Anthropic's
    return Launch([program, *arguments], changes)


def _claude_variables(settings: Path | str) -> Object:
    """From a file, or from JSON. A pipe can be read only once, and is left for Claude Code."""
    if isinstance(settings, Path):
        return as_object(_read(settings, json.loads).get("env")) if os.path.isfile(settings) else {}
    try:
        return as_object(as_object(json.loads(settings)).get("env"))
    except ValueError:
        return {}  # Claude Code reports that itself


def _codex(launch: Launch, address_for: AddressFor) -> Launch:
    """Only the address of the chosen provider changes, so that its login and its list of sessions stay as they are."""
    command, environment = launch
    if "--oss" in command:
        _warn("With --oss, Codex goes past the proxy. Give that server a base_url under model_providers instead.")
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
    flags += ["-c", "features.enable_request_compression=false"]  # on loopback it only costs time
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
        settings = as_object(json.loads(answer.stdout))
    except ValueError:
        raise UsageError(f"`{command[0]} debug config` did not give its settings. {answer.stderr.strip()}") from None
    try:
        inline = as_object(json.loads(environment.get("OPENCODE_CONFIG_CONTENT") or "{}"))
    except ValueError:
        raise UsageError("OPENCODE_CONFIG_CONTENT must be plain JSON, since the proxy's address joins it.") from None

    providers = as_object(settings.get("provider"))
    logins = _read(_opencode_folder(environment, "XDG_DATA_HOME", ".local/share") / "auth.json", json.loads)

    def address(name: str, api_base: str, *protocols: str) -> str:
        if name != "openai" or as_object(logins.get(name)).get("type") != "oauth":
            return address_for(Upstream(api_base, protocols)) + "/v1"
        # On a ChatGPT login, OpenCode sends whatever is meant for /v1/responses to ChatGPT's backend instead.
        is_diverted = api_base.rstrip("/").endswith("/v1")
        return address_for(Upstream(_CHATGPT_BASE if is_diverted else api_base, ("responses",))) + V1_ALIAS

    covered = set(_OPENCODE_PACKAGES)
    for name, provider in providers.items():
        api_base = as_object(provider.get("options")).get("baseURL")
        package = provider.get("npm") or _OPENCODE_PACKAGES.get(name, "@ai-sdk/openai-compatible")
        if api_base and package in _OPENCODE_PROTOCOLS:
            options = inline.setdefault("provider", {}).setdefault(name, {}).setdefault("options", {})
            options["baseURL"] = address(name, api_base, _OPENCODE_PROTOCOLS[package])
            covered.add(name)
    if past := sorted(_opencode_providers(launch, settings, logins) - covered):
        _warn(
            f"OpenCode's requests to {', '.join(past)} will go past the proxy. It covers anthropic, openai, and any "
            "provider that has options.baseURL in opencode.json and speaks their protocols."
        )
    changes = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(inline),
        "OPENAI_BASE_URL": address("openai", _openai_base(environment), "responses", "chat"),
        "ANTHROPIC_BASE_URL": address_for(_anthropic(environment)) + "/v1",
    }
    return Launch(command, changes)


def _opencode_providers(launch: Launch, settings: Object, logins: Object) -> set[str]:
    """The one that it will start with, or else those that it may choose from. With none set up, it calls its own."""
    command, environment = launch
    named = [settings.get("model"), *(model for _, model in _option_values(command, "-m", "--model"))][-1]
    state = _read(_opencode_folder(environment, "XDG_STATE_HOME", ".local/state") / "model.json", json.loads)
    recent = [as_text(model.get("providerID")) for model in as_objects(state.get("recent"))]
    if chosen := as_text(named).partition("/")[0] or next(iter(recent), ""):
        return {chosen}
    with_keys = (name for name in _OPENCODE_PACKAGES if environment.get(f"{name.upper()}_API_KEY"))
    return {*as_object(settings.get("provider")), *logins, *with_keys} or {"opencode"}


def _opencode_folder(environment: Mapping[str, str], variable: str, in_home: str) -> Path:
    return Path(environment.get(variable) or Path.home() / in_home) / "opencode"


def _past_http_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """A company's HTTP proxy cannot reach this machine's loopback."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        return {}
    hosts = environment.get("no_proxy") or environment.get("NO_PROXY")
    if hosts == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{hosts},127.0.0.1" if hosts else "127.0.0.1")


def _warn(problem: str) -> None:
    print(f"context-proxy: {problem}", file=sys.stderr, flush=True)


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


def _option_values(command: Sequence[str], short: str | None, long: str) -> list[tuple[int, str]]:
    """Each value of an option, with the index of the argument that follows it."""
    found = []
    for index, argument in enumerate(command):
        if argument == "--":
            break
        if argument in (short, long) and index + 1 < len(command):
            found.append((index + 2, command[index + 1]))
        elif argument.startswith(f"{long}="):
            found.append((index + 1, argument.partition("=")[2]))
        elif short and argument.startswith(short) and argument != short:
            found.append((index + 1, argument.removeprefix(short).removeprefix("=")))
    return found
