"""A server on loopback that answers any path as a test says, and keeps what it was sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from testbed import replies
from testbed.replies import Say

_PROTOCOLS = {"completions": "chat", "responses": "responses", "messages": "messages"}


class Received(NamedTuple):
    method: str
    path: str  # with its query
    headers: dict
    body: dict | bytes  # the bytes of one that is encoded


class Recorder(ThreadingHTTPServer):
    """`pages` are JSON replies or bare statuses by path, or functions that give one for a request's headers.

    Any other POST to a model's endpoint is answered in its protocol.
    """

    def __init__(self, pages=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.received = pages or {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def posts(self):
        return [one for one in self.received if one.method == "POST"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        headers = {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers}
        data = self.rfile.read(int(headers.get("content-length", 0)))
        body = data if "content-encoding" in headers else json.loads(data or "{}")
        self.server.received.append(Received(self.command, self.path, headers, body))
        path = self.path.partition("?")[0]
        page, protocol = self.server.pages.get(path), _PROTOCOLS.get(path.rpartition("/")[2])
        if callable(page):
            page = page(headers)
        if isinstance(page, int):
            self.send_response(page)
            self.end_headers()
            return
        if page is None and protocol:
            page = replies.whole(protocol, Say("They spoke of rivers."), 0)
        data = json.dumps(page or {"error": "Not found."}).encode()
        self.send_response(200 if page else 404)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_DELETE = do_CONNECT = do_GET

    def log_message(self, *_):
        pass
