"""A small stand-in for the Hugging Face hub, on loopback, that records what it is asked."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []
        self.sent_bytes = 0
        self.ranges = True
        self.failure = None
        """A status and an error code that answer every request."""
        self.hiccups = []
        """Statuses that answer the next requests for a range, one each."""
        self.listing_hiccups = []
        """The same for a repository's listing."""

    def add(self, name, files):
        self.repos[name] = {
            n: c if isinstance(c, bytes) else json.dumps(c).encode() for n, c in files.items()
        }


@contextmanager
def running_hub():
    with MockHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        asked = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        name = next((name for name in hub.repos if asked and name.lower() == asked[1].lower()), None)
        if hub.failure or name is None:
            status, code = hub.failure or (404, "RepoNotFound")
            return self.answer(status, b"", {"X-Error-Code": code})
        if asked[2] is None:
            if hub.listing_hiccups:
                return self.answer(hub.listing_hiccups.pop(0), b"", {})
            siblings = [{"rfilename": file} for file in hub.repos[name]]
            return self.answer(
                200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode(), {}
            )
        content = hub.repos[name][asked[2]]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and hub.hiccups:
            return self.answer(hub.hiccups.pop(0), b"", {})
        if not (span and hub.ranges):
            return self.answer(200, content, headers)
        first, last = int(span[1]), min(int(span[2]), len(content) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        return self.answer(206 if first <= last else 416, content[first : last + 1], headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent_bytes += len(body)
            # A client that has read enough hangs up.
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps the tests' stderr for what rowsplit prints."""
