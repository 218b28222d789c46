"""A loopback server of ranges, which makes each request wait as a distant one would."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LATENCY = 0.1


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.origin = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent: list[int] = []  # the bytes of each reply

    def tally(self) -> str:
        """Say what was asked since the last time."""
        sent, self.sent = self.sent, []
        return f"{len(sent):,} requests, {sum(sent) / 1e6:,.0f} MB"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        time.sleep(LATENCY)
        path = self.server.folder / self.path.lstrip("/")
        size = path.stat().st_size if path.is_file() and ".." not in self.path else 0
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (
            (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted and size else (0, size)
        )
        self.send_response(404 if not size else 206 if wanted else 200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{size}"')
        self.send_header("Accept-Ranges", "bytes")
        if wanted and size:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.end_headers()
        self.server.sent.append((end - start) * (self.command == "GET"))
        if size and self.command == "GET":
            with path.open("rb") as file, suppress(ConnectionError):
                self.connection.sendfile(file, start, end - start)

    do_HEAD = do_GET


@contextmanager
def serving(folder: Path) -> Iterator[Server]:
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
