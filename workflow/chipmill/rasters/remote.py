"""Ranged reads over HTTP, with time-outs and bounded retries."""

from __future__ import annotations

import math
import os
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from chipmill.errors import InputError, ReadError
from chipmill.model.scene import File
from chipmill.rasters import redact, s3

SCHEMES = ("http://", "https://", "s3://")

_PASSING = (408, 429, 500, 502, 503, 504)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 5
_FIRST_WAIT = 0.25
# Each costs a whole time-out, so stalls get fewer tries than quick failures.
_MOST_STALLS = 2
_STALLED = "the server stalled"
# A server that trickles is given up on, like one that stalls.
_SLOWEST_BYTES_A_SECOND = 1024
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-\d+/(\d{1,19})")


@dataclass(frozen=True, slots=True)
class _Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes | None  # None if it was longer than the caller allowed


class RemoteBytes:
    """Ranges of a remote file. Opening costs one request, for its size and version."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._url = fetchable(file)
        # A signed URL allows GET alone, so HEAD is of no use.
        reply = _get(file, self._url, {"Range": "bytes=0-0"}, 1, absent=(416,))
        empty = reply.status == 416 or (reply.status == 200 and reply.body == b"")
        self.size = 0 if empty else self._total_size(reply, 0)
        self._version = _version(reply)
        self.stamp = f"{self.size}-{self._version or secrets.token_hex(16)}"

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise _failure(self._file, f"it is cut off before byte {offset + length:,}")
        if length == 0:
            return b""
        wanted = {"Range": f"bytes={offset}-{offset + length - 1}"}
        reply = _get(self._file, self._url, wanted, length)
        if self._total_size(reply, offset) != self.size or _version(reply) != self._version:
            raise _failure(self._file, "it changed on the server while it was being read")
        if reply.body is None or len(reply.body) != length:
            raise _failure(self._file, "the server sent the wrong number of bytes")
        return reply.body

    def _total_size(self, reply: _Reply, offset: int) -> int:
        sent = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if reply.status != 206 or sent is None or int(sent[1]) != offset:
            raise ReadError(
                f"{self._file}: the server ignores Range requests, so parts of the file cannot "
                "be read. Download the scene, or serve it from a server that supports them."
            )
        return int(sent[2])


def download(file: File, limit: int) -> bytes | None:
    """Return a whole document, or None if it has more than `limit` bytes."""
    return _get(file, fetchable(file), {}, limit).body


def sidecar(file: File, limit: int) -> bytes | None:
    """Return a raster's `.aux.xml`, or None if the server has none to give."""
    path, mark, query = file.location.partition("?")
    beside = File(location=f"{path}.aux.xml{mark}{query}")
    reply = _get(beside, fetchable(beside), {}, limit, absent=(400, 401, 403, 404))
    return reply.body if reply.status == 200 else None


def fetchable(file: File) -> str:
    """Return the http(s) URL to request. It may hold a signature."""
    if not file.location.startswith(SCHEMES):
        raise ReadError(f"{file}: only http://, https:// and s3:// links can be read.")
    if file.location.startswith("s3://"):
        return s3.signed_url(file)
    return file.location.partition("#")[0].replace(" ", "%20")


def _timeout() -> float:
    return _setting("CHIPMILL_HTTP_TIMEOUT", 20, least=0.1, most=3600)


def _retries() -> int:
    return int(_setting("CHIPMILL_HTTP_RETRIES", 5, least=0, most=10))


def _setting(name: str, default: float, *, least: float, most: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise InputError(f"{name} is {os.environ[name]!r}. Set it from {least} to {most}.")
    return value


def _get(
    file: File, url: str, headers: dict[str, str], limit: int, *, absent: tuple[int, ...] = ()
) -> _Reply:
    from urllib3.exceptions import HTTPError

    stalls = 0
    for attempt in range(_retries() + 1):
        if attempt:
            time.sleep(_FIRST_WAIT * 2 ** (attempt - 1))
        try:
            with redact.hidden_from_logs(url):
                reply = _follow(url, headers, limit)
        except InputError:
            raise
        except ValueError:
            reason = "it is not a valid link"
            break
        except (HTTPError, OSError) as error:
            reason = _describe(error)
            stalls += reason.startswith(_STALLED)
            if stalls == _MOST_STALLS:
                break
            continue
        if reply.status in (200, 206, *absent):
            return reply
        reason = f"the server answered HTTP {reply.status}"
        if reply.status in (401, 403):
            reason += ", so it needs credentials, or its signature has expired"
        if reply.status not in _PASSING:
            break
    if attempt:
        reason += f", on the last of {attempt + 1} tries"
    # Raised out here so that no exception that quotes the URL is chained to it.
    raise _failure(file, redact.scrub(reason, url))


def _follow(url: str, headers: dict[str, str], limit: int) -> _Reply:
    for _ in range(_MOST_REDIRECTS):
        reply = _request(url, headers, limit)
        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
            break
        url = urljoin(url, reply.headers["Location"])
    return reply


def _request(url: str, headers: dict[str, str], limit: int) -> _Reply:
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    parts = urlsplit(url)
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers = headers | urllib3.make_headers(basic_auth=login)
    proxy = getproxies().get(parts.scheme)
    pool = _pool(None if not proxy or proxy_bypass(parts.hostname or "") else proxy, os.getpid())
    timeout, start = _timeout(), time.monotonic()
    response = pool.request(
        "GET", url, headers=headers, timeout=timeout, retries=False, preload_content=False
    )
    pieces, count = [], 0
    try:
        while response.status in (200, 206) and count <= limit:
            if not (piece := response.read1(2**20)):
                break
            pieces.append(piece)
            count += len(piece)
            if time.monotonic() - start > 2 * timeout + count / _SLOWEST_BYTES_A_SECOND:
                raise TimeoutError
    finally:
        # A response that was read to its end has already given its connection back for reuse.
        response.close()
        response.release_conn()
    return _Reply(response.status, response.headers, b"".join(pieces) if count <= limit else None)


@lru_cache(maxsize=8)
def _pool(proxy: str | None, _process: int) -> Any:
    import certifi
    import urllib3

    bundle = os.environ.get("CURL_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or certifi.where()
    if proxy is None:
        return urllib3.PoolManager(maxsize=32, ca_certs=bundle)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=32, ca_certs=bundle)


def _version(reply: _Reply) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""


def _describe(error: Exception) -> str:
    from urllib3 import exceptions

    if isinstance(error, exceptions.NewConnectionError):
        return "the server could not be reached"
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        return f"{_STALLED} for {_timeout():g} s (CHIPMILL_HTTP_TIMEOUT)"
    if isinstance(error, exceptions.ProtocolError):
        return "the connection broke"
    return str(error)


def _failure(file: File, reason: str) -> ReadError:
    return ReadError(f"{file}: cannot be read: {reason}. Check the link, then rerun.")
