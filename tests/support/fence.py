"""Notes, and stops, each connection or name lookup of this process that is not for a given loopback port."""

import sys
from contextlib import contextmanager

_fences = []


def _watch(event, arguments):
    if not _fences or event not in ("socket.connect", "socket.getaddrinfo"):
        return
    ports, strays = _fences[-1]
    address = arguments[1] if event == "socket.connect" else arguments
    if address[0] not in ("127.0.0.1", b"127.0.0.1") or address[1] not in ports:
        strays.append(address[:2])
        raise ConnectionRefusedError(f"{address[:2]} is outside the fence")


sys.addaudithook(_watch)


@contextmanager
def fence(*ports):
    """Gives the list of addresses that were stopped. A library may swallow the error, so a test has to look there."""
    strays = []
    _fences.append((ports, strays))
    try:
        yield strays
    finally:
        _fences.pop()
