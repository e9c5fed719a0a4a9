"""Loads the settings, and checks that each route leads to a provider."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from context_proxy.errors import ProxyError, UsageError
from context_proxy.providers import passthrough, targets
from context_proxy.settings import loader, routing
from context_proxy.settings.schema import Settings


def load_settings(source: Path | Mapping[str, Any] | None, environment: Mapping[str, str] = os.environ) -> Settings:
    """`source` is a YAML file, or a mapping of the same shape. None means ./proxy.yaml, or else the built-in defaults.

    Raises UsageError, with a line for each wrong setting.
    """
    fault_of = partial(targets.fault_of, environment=environment)
    if isinstance(source, Mapping):
        settings = loader.load_mapping(source, environment, fault_of)
    else:
        settings = loader.load(source, environment, fault_of)
    if settings.passthrough:
        _check_passthrough(settings, settings.passthrough, environment)
    return settings


def _check_passthrough(settings: Settings, name: str, environment: Mapping[str, str]) -> None:
    route = routing.match(settings.routes, name)
    assert route, "the loader has checked that a route serves it"
    try:
        target = targets.resolve(route, name, environment)
    except ProxyError as error:
        raise UsageError(f"passthrough: {error.message}") from None
    if not target.takes_http:
        raise UsageError(f"passthrough: {passthrough.why_unreachable(target, 'files and batches')}")
