"""A web server on loopback, with ranges, that counts what it sends and can be slow or fail.

Run as a module, it serves a folder from a process of its own, and prints its address:

    python -m tests.storage.web_server FOLDER SECONDS_TO_FIRST_BYTE BYTES_PER_SECOND
"""

import itertools
import mmap
import re
import sys
import threading
import time
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_SENT_AT_ONCE = 256 << 10


class _Requests(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        body, server, began = self._answer(), self.server, time.monotonic()
        for start in range(0, len(body), _SENT_AT_ONCE):
            piece = body[start : start + _SENT_AT_ONCE]
            if server.rate:
                time.sleep(max(0, began + (start + len(piece)) / server.rate - time.monotonic()))
            with server.lock:
                server.sent += len(piece)
            self.wfile.write(piece)

    def _answer(self):
        """Sends the status and the headers, and returns the body."""
        server = self.server
        server.before(self)
        server.requests.append((self.command, self.path, self.headers["Range"]))
        time.sleep(server.delay)
        content = server.files.get(self.path[1:], server.files.get(self.path[1:].split("?")[0]))
        trouble = server.refusal or (404 if content is None else server.trouble(self))
        if isinstance(trouble, int):
            return self._start(trouble, {"Retry-After": server.retry_after}, b"")
        headers = {"ETag": server.tag_of(content)} if server.has_etags else {}
        span = re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        status, body = 200, memoryview(content)
        if span and server.has_ranges:
            start, size = int(span[1]), len(content)
            stop = min(int(span[2] or size) + 1, size)
            if start >= size:
                return self._start(416, {"Content-Range": f"bytes */{size}"}, b"")
            status, body = 206, body[start:stop]
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._start(status, headers, body)
        self.close_connection |= trouble == "cut"
        return body[: len(body) // 2] if trouble == "cut" else body

    def _start(self, status, headers, body):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        return body


class WebServer(ThreadingHTTPServer):
    """Serves `files`, a dict of names and contents.

    `sent` counts the bytes of bodies, and `requests` lists each method, path and range. `refusal`
    is a status for every request. `trouble(request)` may give a status for one, or "cut" to hang up
    halfway through its body. `delay` is in seconds, and `rate` in bytes a second and connection.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Requests)
        self.host = f"127.0.0.1:{self.server_port}"
        self.files, self.requests, self.sent, self.lock = {}, [], 0, threading.Lock()
        self.has_etags = self.has_ranges = True
        self.refusal, self.retry_after, self.delay, self.rate = None, 0, 0, None
        self.before = self.trouble = lambda request: None
        self._tags = {}

    def handle_error(self, *arguments):
        """A client may hang up."""

    def tag_of(self, content):
        if id(content) not in self._tags:  # The content is kept, so that its id is.
            self._tags[id(content)] = f'"{zlib.crc32(content)}"', content
        return self._tags[id(content)][0]

    def put(self, name, content):
        """Returns the URL."""
        self.files[name] = content
        return f"http://{self.host}/{name}"

    def put_files(self, paths):
        return [self.put(path.name, path.read_bytes()) for path in paths]

    def fail_one_in(self, count):
        """From now on, by turns with 503, a cut body, 429 and 500."""
        troubles = [[*[None] * (count - 1), kind] for kind in (503, "cut", 429, 500)]
        turns = itertools.cycle(itertools.chain(*troubles))
        self.trouble = lambda request: next(turns)


@contextmanager
def web_server():
    with WebServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def main(folder, delay, rate):
    """Serves until its standard input is closed."""
    with web_server() as server:
        server.delay, server.rate = float(delay), float(rate)
        for path in Path(folder).iterdir():
            with path.open("rb") as stream:
                content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            server.put(path.name, content)
            server.tag_of(content)
        print(f"http://{server.host}", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
