"""The settings of a running server: its file with the flags laid over it, and what a new version of it may change.

A reload is stricter than a start. A file that is being written is often valid as far as it goes, and what it lacks
would fall back on the built-in defaults: every model, and no auth. So the signs of such a file are faults here.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from context_proxy.errors import UsageError
from context_proxy.providers.configuration import load_settings
from context_proxy.providers.targets import holds_keys
from context_proxy.settings.loader import DEFAULT_FILE
from context_proxy.settings.schema import Settings
from context_proxy.settings.yaml_document import YamlDocument
from context_proxy.web.access import is_loopback

# These size or open something that lasts as long as the process. So does `store`.
_LASTING_SERVER_SETTINGS = ("host", "port", "cache_mb", "user_memory_mb", "summary_concurrency", "drain_seconds")
_SETTLE_SECONDS = 0.05  # a file is taken only if it has stayed the same for this long
_MOST_READS = 40


class Version(NamedTuple):
    raw: bytes
    settings: Settings
    awaiting_restart: list[str]  # the settings whose new values are not in `settings`


class SettingsFile:
    def __init__(self, path: Path | None, flags: Mapping[str, object]) -> None:
        """`flags` are the command line's values for the `server` section. Raises UsageError."""
        self.path = path or DEFAULT_FILE
        self._flags = flags
        self.settings = self._with_flags(load_settings(path))
        check_exposure(self.settings)
        self._raw = self._read() if self.path.is_file() else b""

    def read_again(self) -> Version:
        """Raises UsageError for a file that must not be used. Nothing changes before `accept`."""
        raw, settings = self._load_settled()
        self._check_whole(raw)
        settings, awaiting_restart = _with_lasting_values(self._with_flags(settings), running=self.settings)
        check_exposure(settings)
        if self.settings.auth.enabled and not (settings.auth.enabled or settings.server.allow_unauthenticated):
            raise UsageError(
                f"{self.path} has no auth, so the proxy would be open. If that is meant, restart it, or set "
                "server.allow_unauthenticated."
            )
        return Version(raw, settings, awaiting_restart)

    def accept(self, version: Version) -> None:
        self._raw, self.settings = version.raw, version.settings

    def _with_flags(self, settings: Settings) -> Settings:
        return settings.model_copy(update={"server": settings.server.model_copy(update=self._flags)})

    def _read(self) -> bytes:
        try:
            if self.path.exists() and not self.path.is_file():  # reading a pipe again may never end
                raise UsageError(f"Cannot read the settings file {self.path} again: it is not a regular file.")
            return self.path.read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read the settings file {self.path}: {error.strerror}.") from None

    def _load_settled(self) -> tuple[bytes, Settings]:
        for _ in range(_MOST_READS):
            raw = self._read()
            time.sleep(_SETTLE_SECONDS)
            if self._read() == raw:
                settings = load_settings(self.path)
                if self._read() == raw:
                    return raw, settings
        raise UsageError(f"{self.path} is still being written.")

    def _check_whole(self, raw: bytes) -> None:
        new, old = (YamlDocument(str(self.path), text, os.environ) for text in (raw, self._raw))
        if new.data is None:
            raise UsageError(f"{self.path} is empty.")
        if old.has(("routes", 0)) and not new.has(("routes", 0)):
            raise UsageError(f'{self.path} has no routes. To serve every model, give it a route named "*".')


def check_exposure(settings: Settings) -> None:
    server = settings.server
    if is_loopback(server.host) or settings.auth.enabled or server.allow_unauthenticated:
        return
    if exposed := next((route for route in settings.routes if holds_keys(route, os.environ)), None):
        raise UsageError(
            f"Refusing to listen on {server.host} with no auth: anyone who reaches the port could spend the provider "
            f"key of the route '{exposed.name}'. Set auth.keys, or accept that with --allow-unauthenticated."
        )


def _with_lasting_values(new: Settings, running: Settings) -> tuple[Settings, list[str]]:
    """The new settings with the running values of those that need a restart, and the names of those that differed."""
    lasting = {name: getattr(running.server, name) for name in _LASTING_SERVER_SETTINGS}
    names = [f"server.{name}" for name, value in lasting.items() if getattr(new.server, name) != value]
    if new.store != running.store:
        names.append("store")
    return new.model_copy(update={"store": running.store, "server": new.server.model_copy(update=lasting)}), names
