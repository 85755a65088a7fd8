"""A real S3 server (moto) on loopback, which can go away, come back and answer badly."""

import logging
import threading
import uuid
from contextlib import contextmanager

import fsspec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "not-a-real-secret/0123456789"


class Server:
    """`requests` lists each method and path.

    `fault(method, path)` may wait, and may give a status to answer with, or "cut" for half a body.
    """

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests, self.fault, self.port = [], None, 0
        self._moto = DomainDispatcherApplication(lambda service: create_backend_app("s3"))
        self._lock = threading.Lock()  # moto's own state is not safe among threads
        self.start()

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "not-a-real-key",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }

    @property
    def fs(self):
        return fsspec.filesystem(
            "s3", endpoint_url=self.env["AWS_ENDPOINT_URL"], key="k", secret="s", use_listings_cache=False
        )

    def bucket(self, folder=None):
        """The URL of a new bucket, which holds the files of `folder`."""
        self.fs.mkdir(name := f"b{uuid.uuid4().hex[:12]}")
        if folder is not None:
            paths = (path for path in folder.rglob("*") if path.is_file())
            self.fs.pipe({f"{name}/{path.relative_to(folder)}": path.read_bytes() for path in paths})
        return f"s3://{name}"

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    @contextmanager
    def away(self):
        """Connections are refused within the block. The objects stay."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def _answer(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append(request)
        fault = self.fault and self.fault(*request)
        if isinstance(fault, int):
            start_response(f"{fault} Injected", [("Content-Length", "0")])
            return []
        with self._lock:
            body = b"".join(self._moto(environ, start_response))
        return [body[: len(body) // 2] if fault == "cut" else body]
