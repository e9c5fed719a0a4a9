"""A loopback relay in front of a server, which can stop passing bytes as a broken network does."""

import select
import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._upstream = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.silent = False
        self.accepted = 0
        self._peers = {}
        self._stopping = False
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()
        for one in (self._listener, *self._peers):
            one.close()

    def _serve(self):
        while not self._stopping:
            for ready in select.select([self._listener, *self._peers], [], [], 0.02)[0]:
                if ready is self._listener:
                    client, server = ready.accept()[0], socket.create_connection(("127.0.0.1", self._upstream))
                    self._peers |= {client: server, server: client}
                    self.accepted += 1
                elif ready in self._peers:
                    self._pass_on(ready)

    def _pass_on(self, source):
        with suppress(OSError):
            if data := source.recv(65536):
                if not self.silent:
                    self._peers[source].sendall(data)
                return
        peer = self._peers.pop(source)
        del self._peers[peer]
        source.close()
        peer.close()
