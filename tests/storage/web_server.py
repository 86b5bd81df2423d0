"""A web server on loopback, with ranges."""

import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Requests(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        server = self.server
        server.before(self)
        content = server.files.get(self.path[1:], server.files.get(self.path[1:].split("?")[0]))
        if server.refusal or content is None:
            self.send_error(server.refusal or 404)
            return b""
        span = re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        part = content[int(span[1]) : int(span[2]) + 1] if span else content
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{len(content)}")
        if server.has_etags:
            self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        return part


@contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Requests) as server:
        server.files, server.refusal, server.has_etags = {}, None, True
        server.before = lambda request: None
        server.handle_error = lambda *arguments: None
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
