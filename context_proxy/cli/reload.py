"""One reload: read the settings file, put it in force, and log and count what came of it.

Only the process that was started reads the file. Workers are told what it found, so they cannot disagree.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from context_proxy.cli.settings_file import SettingsFile
from context_proxy.errors import UsageError
from context_proxy.providers import wire
from context_proxy.settings.schema import Settings
from context_proxy.telemetry import logs
from context_proxy.telemetry.metrics import ReloadOutcome

logger = logging.getLogger("context_proxy")


class Revision(NamedTuple):
    """What a serving process needs to know after a reload."""

    settings: Settings
    reloads: Mapping[ReloadOutcome, int]


class Reloader:
    def __init__(self, file: SettingsFile, apply: Callable[[Revision], None]) -> None:
        self._file = file
        self._apply = apply
        self._counts: Counter[ReloadOutcome] = Counter()

    def reload(self) -> None:
        """Never raises. Its line in the log comes last, so whoever sees that can rely on it."""
        try:
            self._reload()
        except UsageError as error:
            self._refuse(_without_keys(" ".join(str(error).splitlines()), self._file.settings))
        except Exception as error:  # noqa: BLE001 - the next reload must still work
            self._refuse(f"{type(error).__name__}.")  # its text may quote the file

    def _reload(self) -> None:
        old, version = self._file.settings, self._file.read_again()
        outcome = ReloadOutcome.NEEDS_RESTART if version.awaiting_restart else ReloadOutcome.APPLIED
        self._publish(version.settings, outcome)
        self._file.accept(version)
        logs.set_format(version.settings.server.log_format)

        changed = [name for name, value in version.settings if value != getattr(old, name)]
        message = f"Reloaded {self._file.path}. Changed: {', '.join(changed) or 'nothing'}."
        level = logging.INFO
        if version.awaiting_restart:
            message += f" Not changed until a restart: {', '.join(version.awaiting_restart)}."
            level = logging.WARNING
        fields = {"reload": outcome.value, "changed": changed, "needs_restart": version.awaiting_restart}
        logger.log(level, message, extra={"fields": fields})

    def _refuse(self, problem: str) -> None:
        self._publish(self._file.settings, ReloadOutcome.REFUSED)
        fields = {"reload": ReloadOutcome.REFUSED.value}
        logger.error("Not reloaded, and the settings stay as they were: %s", problem, extra={"fields": fields})

    def _publish(self, settings: Settings, outcome: ReloadOutcome) -> None:
        counts = self._counts + Counter([outcome])
        self._apply(Revision(settings, counts))
        self._counts = counts


def _without_keys(message: str, settings: Settings) -> str:
    """A message may quote a value, and a slip of the editor may have put a key in that value's place."""
    keys = [settings.auth.admin_key, *(caller.key for caller in settings.auth.keys), *wire.secrets_in(os.environ)]
    for route in settings.routes:
        keys += [route.api_key, *wire.secrets_in(route.litellm_params)]
    return wire.redact(message.encode(errors="replace"), *keys).decode()
