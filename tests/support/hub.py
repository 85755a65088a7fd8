"""A hub on this machine, which the client in this process talks to."""

import hashlib
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import pytest


class Hub:
    """It has one repository. `refusals` maps the end of a path to a status and an error code."""

    NAME = "tiny/model"

    def __init__(self):
        self.commits, self.branches, self.refusals, self.sent = {}, {}, {}, []

    def push(self, folder, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = filter(lambda path: path.is_file(), folder.rglob("*"))
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.branches[branch] = commit
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        for end, (status, code) in self.refusals.items():
            if path.endswith(end):
                return status, {"X-Error-Code": code} if code else {}, b""
        if path.startswith("/api/"):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        name, _, rest = path.partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = self.branches.get(unquote(revision), revision)
        if name != f"/{self.NAME}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if (body := self.commits[commit].get(file)) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers, self.body = self.server.hub.answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(self.body)}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.hub.sent += [self.path] * bool(self.body)
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(cache):
    """The client read its settings when it was imported, so they are patched. It reaches no other host."""
    from huggingface_hub import close_session, constants, hf_api

    def look_up(host, *arguments, real=socket.getaddrinfo, **named):
        if host != "127.0.0.1":
            pytest.fail(f"the client asked for {host}")
        return real(host, *arguments, **named)

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.hub, address = Hub(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(hf_api.api, "endpoint", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr("huggingface_hub.utils._http.time", mock.Mock())  # it retries without waiting
        patch.setattr(socket, "getaddrinfo", look_up)
        patch.setenv("no_proxy", "*")
        close_session()
        try:
            yield server.hub
        finally:
            close_session()
            server.shutdown()
