"""Turns what LiteLLM raises into the proxy's own errors, with any key removed.

LiteLLM wraps the exceptions of several HTTP libraries, sometimes in a class that hides the cause. So the whole chain of
causes is examined, and by class name, which needs none of those libraries to be imported.
"""

import os
import re

from context_proxy.errors import ProxyError
from context_proxy.providers import wire
from context_proxy.providers.upstream import Target
from context_proxy.text import jsonio

_CONNECTION_ERRORS = ("ConnectError", "ClientConnectorError", "ServerDisconnectedError", "RemoteProtocolError")
_SECRET_VARIABLE = re.compile("_(KEY|TOKEN|SECRET)")
_MAX_CAUSES = 12  # a chain can be a loop
_MAX_MESSAGE_CHARACTERS = 4000


def translate(target: Target, error: Exception, key: str | None) -> ProxyError:
    """An UpstreamError if no reply came, and a plain ProxyError if the request was refused."""
    names = _class_names(error)
    if any("Timeout" in name for name in names):
        return wire.timed_out(target)
    for name in names:
        if name in _CONNECTION_ERRORS:
            return wire.unreachable(target, name)

    status = getattr(error, "status_code", None)
    if not (isinstance(status, int) and 400 <= status < 600):
        status = 502
    code = "context_length_exceeded" if "ContextWindowExceededError" in names else "provider_error"
    return ProxyError(status, code, _safe_message(target, error, key))


def _class_names(error: BaseException | None) -> list[str]:
    names: list[str] = []
    while error is not None and len(names) < _MAX_CAUSES:
        names.append(type(error).__name__)
        error = error.__cause__ or error.__context__
    return names


def _safe_message(target: Target, error: Exception, key: str | None) -> str:
    message = str(getattr(error, "message", None) or error)
    message = message.partition("Traceback (most recent")[0]
    # LiteLLM also finds keys in the environment by itself, so any of those could be quoted.
    from_environment = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    from_settings = wire.secrets_in(target.route.litellm_params)
    safe = wire.redact(jsonio.encode_text(message), key, *from_settings, *from_environment)
    return jsonio.decode_text(safe)[:_MAX_MESSAGE_CHARACTERS]  # cut last, or half a key could be left
