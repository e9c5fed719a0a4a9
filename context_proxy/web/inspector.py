"""The inspector's files. They hold no data, so anyone may load them. What they fetch obeys auth."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route as Endpoint

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def inspector_endpoints() -> list[Endpoint]:
    files = {path.name: path for path in Path(__file__).with_name("ui").iterdir() if path.suffix in _MEDIA_TYPES}

    async def serve_file(request: Request) -> Response:
        path = files.get(request.path_params["name"] or "index.html")
        if path is None:
            raise HTTPException(404)
        return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)

    async def redirect(_: Request) -> Response:
        return RedirectResponse("ui/")

    return [Endpoint("/ui/{name:path}", serve_file), Endpoint("/", redirect), Endpoint("/ui", redirect)]
