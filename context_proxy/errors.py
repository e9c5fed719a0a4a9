"""Errors whose message is written for the person who has to fix the cause."""


class ProxyError(Exception):
    """A refusal by the proxy itself. The web layer gives it the shape of the protocol that was called."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


def invalid(param: str, problem: str) -> ProxyError:
    return ProxyError(400, "invalid_request", f"'{param}' {problem}.", param)


class UpstreamError(ProxyError):
    """The provider could not be reached, timed out, or broke off its reply."""


class StoreError(ProxyError):
    """The store is full, locked, gone or unreachable."""

    def __init__(self, cause: str) -> None:
        super().__init__(503, "store_unavailable", f"The proxy's store is unavailable: {cause}.")


class UsageError(Exception):
    """A wrong setting, argument or input file. It stops a command."""
