"""A bucket on loopback: gcp-storage-emulator, with the conditional writes that it lacks, and faults."""

import functools
import http.server
import io
import json
import logging
import random
import re
import threading
import time
import urllib.parse
from typing import NamedTuple

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.handlers.objects import _checksums
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

BUCKET = "bucket"

logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # A 404 is an error to it.


class Request(NamedTuple):
    method: str
    name: str
    sent: int
    """The bytes of its body."""
    asked: int
    """The bytes of its range."""


class Emulator(http.server.HTTPServer):
    """It answers one request at a time, so a check and its write are one step."""

    request_queue_size = 64

    def __init__(self):
        self.storage = Storage(use_memory_fs=True)
        create_bucket(BUCKET, self.storage)
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, self.storage))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failing, self.failures, self.chance = 0.0, 0, random.Random(0)
        self.refuses = lambda method, name: False
        self.requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def generations(self):
        objects, _ = self.storage.get_file_list(BUCKET)
        return {one["name"]: one["generation"] for one in objects}

    def put(self, name, content):
        """Writes an object without a request, as another client might in the middle of one."""
        resource = {"name": name, "size": str(len(content)), "generation": str(time.time_ns())}
        self.storage.create_file(
            BUCKET,
            name,
            content,
            self.storage.get_file_obj(BUCKET, name)
            | resource
            | {"metadata": {}}
            | _checksums(content, {}),
        )

    def handle_error(self, request, client_address):
        """A client that was killed leaves half a request."""


class _Handler(RequestHandler):
    def answer(self):
        url, server = urllib.parse.urlparse(self.path), self.server
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:
            return
        self.rfile, query = io.BytesIO(body), dict(urllib.parse.parse_qsl(url.query))
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        if query.get("uploadType") == "multipart":
            name = json.loads(re.search(rb"\{.*\}", body)[0])["name"]
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", "1-0")))
        server.requests.append(Request(self.command, name, size, last + 1 - first))
        if status := server.refuses(self.command, name):
            return self.send_error(status)
        # Half of the failures come after the work, as when an answer is lost.
        luck = server.chance.random()
        server.failures += luck < server.failing
        if luck < server.failing / 2:
            return self.send_error(503)
        wanted = query.get("ifGenerationMatch")
        if wanted and wanted != server.generations().get(name, "0"):
            return self.send_error(412)
        if luck < server.failing:
            self.wfile = io.BytesIO()
        getattr(RequestHandler, f"do_{self.command}")(self)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *arguments):
        pass
