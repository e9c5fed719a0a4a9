"""The proxy's own errors, in the shapes that OpenAI's and Anthropic's SDKs expect."""

from context_proxy.errors import ProxyError
from context_proxy.text.jsonio import Object

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def openai_error(error: ProxyError) -> Object:
    general_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _OPENAI_TYPES.get(error.status, general_type)
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def anthropic_error(error: ProxyError) -> Object:
    general_type = "invalid_request_error" if error.status < 500 else "api_error"
    error_type = _ANTHROPIC_TYPES.get(error.status, general_type)
    return {"type": "error", "error": {"type": error_type, "message": error.message, "code": error.code}}
