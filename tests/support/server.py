"""A loopback HTTP server over a folder, which counts bytes and fails on request.

with serve(folder) as server:
    server.fail_every = 3
    read(server.url("B04.tif"))
    assert server.sent < 100_000
"""

import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote


@dataclass
class Server:
    """Change any setting at any time."""

    folder: Path
    origin: str = ""
    token: str | None = None  # if set, a request without ?sig=TOKEN gets 403
    fail_next: int = 0  # this many requests get 503
    fail_every: int = 0  # so does every nth request, but never one twice running
    drop_next: int = 0  # this many replies break off half way
    stall: str | None = None  # requests whose path holds this text get no answer
    stall_past: int = 0  # unless they ask for bytes before this offset
    ranges: bool = True
    etags: bool = True
    redirects: dict[str, str] = field(default_factory=dict)  # path to URL
    delay: float = 0  # seconds before each answer
    # Called first, with the handler and the path. It returns True if it has answered.
    intercept: object = None

    requests: list[str] = field(default_factory=list)  # each path, with its query
    ranges_sent: list[tuple[str, int, int]] = field(default_factory=list)
    open_now: int = 0
    most_open: int = 0
    failed: int = 0
    sent_by_path: Counter = field(default_factory=Counter)

    lock: threading.Lock = field(default_factory=threading.Lock)
    closing: threading.Event = field(default_factory=threading.Event)
    refused: set = field(default_factory=set)

    @property
    def sent(self):
        """Bytes of all bodies so far."""
        return sum(self.sent_by_path.values())

    def url(self, path):
        query = f"?sig={self.token}" if self.token else ""
        return f"{self.origin}/{quote(str(path))}{query}"

    def is_busy(self, request):
        with self.lock:
            turn = self.fail_every and len(self.requests) % self.fail_every == 0
            busy = self.fail_next > 0 or bool(turn and request not in self.refused)
            self.fail_next = max(self.fail_next - 1, 0)
            self.failed += busy
            (self.refused.add if busy else self.refused.discard)(request)
        return busy


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        state = self.server.state
        with state.lock:
            state.requests.append(self.path)
            state.open_now += 1
            state.most_open = max(state.most_open, state.open_now)
        time.sleep(state.delay)
        with state.lock:
            state.open_now -= 1
        name, _, query = self.path.lstrip("/").partition("?")
        if state.intercept and state.intercept(self, unquote(name)):
            return
        name = unquote(name)
        path = state.folder / name
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted else 0
        if state.stall is not None and state.stall in name and start >= state.stall_past:
            state.closing.wait()
            self.close_connection = True
        elif state.is_busy((name, start)):
            self.reply(503)
        elif name in state.redirects:
            self.reply(302, {"Location": state.redirects[name]})
        elif state.token and f"sig={state.token}" not in query.split("&"):
            self.reply(403)
        elif ".." in name or not path.is_file():
            self.reply(404)
        else:
            self.send_file(state, name, wanted if state.ranges else None)

    do_HEAD = do_POST = do_GET

    def send_file(self, state, name, wanted):
        path = state.folder / name
        facts = path.stat()
        size = facts.st_size
        headers = {"ETag": f'"{size}-{facts.st_mtime_ns}"'} if state.etags else {}
        start, end = 0, size
        if wanted:
            start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            if start >= size:
                self.reply(416, {"Content-Range": f"bytes */{size}"})
                return
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with path.open("rb") as stream:
            stream.seek(start)
            body = stream.read(end - start) if self.command == "GET" else b""
        with state.lock:
            if state.drop_next:
                state.drop_next -= 1
                body, self.close_connection = body[: len(body) // 2], True
            state.sent_by_path[name] += len(body)
            state.ranges_sent.append((name, start, start + len(body)))
        self.reply(206 if wanted else 200, headers, end - start)
        self.wfile.write(body)

    def answer(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.reply(status, headers, len(body))
        self.wfile.write(body)
        return True

    def reply(self, status, headers=None, length=0):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def serve(folder, **settings):
    state = Server(Path(folder), **settings)
    with _Server(("127.0.0.1", 0), _Handler) as http:
        http.state = state
        state.origin = f"http://127.0.0.1:{http.server_port}"
        thread = threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield state
        finally:
            state.closing.set()
            http.shutdown()
            thread.join()
