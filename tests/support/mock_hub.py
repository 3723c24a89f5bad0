"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self, repos, gated=()):
        """`repos` is {id: {revision: folder}}."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.gated, self.downloads = repos, gated, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home):
        address = f"http://127.0.0.1:{self.server_port}"
        return {"HF_ENDPOINT": address, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "0"}

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, unquote(urlsplit(self.path).path))
        if not match or match[1] not in self.server.repos:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = match.groups()
        commits = {_digest(str(folder).encode()): folder for folder in self.server.repos[repo].values()}
        folder = (self.server.repos[repo] | commits).get(revision or "main")
        if folder is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit = _digest(str(folder).encode())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if action == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": _digest(data)} for path, data in files.items()
            ]
            return self._answer(200, body=json.dumps(tree).encode())
        if action != "resolve":
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self._answer(200, body=json.dumps(info).encode())
        if repo in self.server.gated:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(name)
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}, files[name])

    do_HEAD = do_GET

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
