"""Errors whose message is written for the person who has to fix the cause."""


class ProxyError(Exception):
    """A request cannot be served.

    `status` is the HTTP status that the proxy answers with, `code` names the cause for programs, and `param` is the
    field at fault, if there is one.
    """

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


def invalid(param: str, problem: str) -> ProxyError:
    return ProxyError(400, "invalid_request", f"'{param}' {problem}.", param)


def no_such_conversation(name: str, param: str | None = None) -> ProxyError:
    problem = f"There is no conversation {name!r}. It was deleted, made with another key or for another user,"
    return ProxyError(404, "conversation_not_found", f"{problem} or not made by POST /v1/conversations here.", param)


def damaged(problem: str) -> ProxyError:
    """The status is one that clients do not retry."""
    return ProxyError(410, "conversation_damaged", f"This conversation is damaged in the proxy's store. {problem}")


def lost_history() -> ProxyError:
    advice = "Send the whole history, with X-Context-History: full, or begin another conversation."
    return damaged(f"Part of the history that this request needs is lost. Its export has what is left. {advice}")


def shutting_down() -> ProxyError:
    return ProxyError(503, "shutting_down", "The proxy was stopped before this request had finished. Send it again.")


class ContextLengthError(ProxyError):
    """What must be forwarded word for word does not fit the route's limits."""

    def __init__(self, message: str, param: str, original_tokens: int) -> None:
        super().__init__(400, "context_length_exceeded", message, param)
        self.original_tokens = original_tokens


class UpstreamError(ProxyError):
    """The provider could not be reached, timed out, or broke off its reply."""


class StoreError(ProxyError):
    """The store is full, locked, gone or unreachable."""

    def __init__(self, cause: str) -> None:
        super().__init__(503, "store_unavailable", f"The proxy's store is unavailable: {cause}.")


def lost_lease() -> StoreError:
    return StoreError("a lease was lost, and another replica has changed this conversation")


class StoreFullError(StoreError):
    """A write found no room."""


class UsageError(Exception):
    """A wrong setting, argument or input file."""
