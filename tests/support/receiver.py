"""A receiver of webhooks on loopback, which verifies each event with OpenAI's SDK."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import openai

SECRET = "whsec_" + base64.b64encode(b"a secret of thirty-two bytes ...").decode()


class Receiver:
    """Answers with `status`, or while that is None not at all. `on_event` runs first, and its result is kept."""

    def __init__(self, status=200, on_event=lambda event: None, location=None):
        self.status = status
        self.tries = []
        self._closed = threading.Event()
        webhooks = openai.OpenAI(base_url="http://127.0.0.1", api_key="none", webhook_secret=SECRET).webhooks
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                event = webhooks.unwrap(self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers))
                status = receiver.status
                seen = dict(event=event, headers=self.headers, path=self.path, status=status, found=on_event(event))
                receiver.tries.append(SimpleNamespace(**seen))
                if status is None:
                    receiver._closed.wait()
                    return
                self.send_response(status)
                if location:
                    self.send_header("Location", location)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def taken(self):
        return [(each.event.type, each.event.data.id) for each in self.tries if each.status == 200]
