"""The network between a browser and a server, which a test can cut or lead to another server."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port = None  # of the server
        self.clients = set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def lead_to(self, port):
        """Ends the open connections, as a restart does. With no port, new ones are closed unanswered."""
        self.port = port
        for client in list(self.clients):
            _hang_up(client)

    @contextmanager
    def cut(self):
        port = self.port
        self.lead_to(None)
        yield
        self.port = port

    def close(self):
        self.lead_to(None)
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.clients.add(self.request)
        if port := self.server.port:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as upstream:
                threading.Thread(target=_copy, args=(upstream, self.request), daemon=True).start()
                _copy(self.request, upstream)
        self.server.clients.discard(self.request)


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
