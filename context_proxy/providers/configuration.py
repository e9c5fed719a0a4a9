"""Loads the settings, and checks that each route leads to a provider."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from context_proxy.providers import targets
from context_proxy.settings import loader
from context_proxy.settings.schema import Settings


def load_settings(source: Path | Mapping[str, Any] | None, environment: Mapping[str, str] = os.environ) -> Settings:
    """`source` is a YAML file, or a mapping of the same shape. None means ./proxy.yaml, or else the built-in defaults.

    Raises UsageError, with a line for each wrong setting.
    """
    fault_of = partial(targets.fault_of, environment=environment)
    if isinstance(source, Mapping):
        return loader.load_mapping(source, environment, fault_of)
    return loader.load(source, environment, fault_of)
