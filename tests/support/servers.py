"""Servers on loopback, for remote storage."""

import collections
import contextlib
import hashlib
import http.server
import os
import re
import threading
import urllib.parse
import uuid


class Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        server, name = self.server, urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/")
        server.asked.append(self.path)
        fault = server.fault(name)
        if fault == "stall":
            return server.closing.wait()
        if isinstance(fault, int | tuple) or not (server.folder / name).is_file():
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            status = status if isinstance(status, int) else 404
            return self.begin(status, headers | {"Content-Length": 0})
        takes_ranges = server.ranges and fault != "whole"
        span = takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        with (server.folder / name).open("rb") as file:
            facts = os.fstat(file.fileno())
            # Hashing a large file for each request would take too long.
            is_large = facts.st_size > 2**23
            version = f"{facts.st_size} {facts.st_ctime_ns}".encode() if is_large else file.read()
            start, stop = (int(span[1]), int(span[2]) + 1) if span else (0, facts.st_size)
            length = max(min(stop, facts.st_size) - start, 0)
            body = os.pread(file.fileno(), length, start) if with_body else b""
        headers = {"ETag": f'"{hashlib.md5(version).hexdigest()}"'}
        if span:
            if start >= facts.st_size:
                return self.begin(416, {"Content-Length": 0})
            headers["Content-Range"] = f"bytes {start}-{start + length - 1}/{facts.st_size}"
        body = bytes(255 - byte for byte in body) if fault == "wrong" else body
        self.begin(206 if span else 200, headers | {"Content-Length": length} | server.headers)
        if with_body:
            with server.counting:
                server.sent[name] += len(body)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    # A connection that finds the queue full is tried again only after a second.
    request_queue_size = 1024
    counting = threading.Lock()


@contextlib.contextmanager
def web_server(folder):
    """``server.fault(name)`` may give a status, a status with headers, or a word.

    "cut" and "wrong" spoil the body, "whole" ignores a range, and "stall" never answers.

    ``server.sent`` counts bytes by file, ``server.asked`` lists the paths as they arrived, and
    ``server.headers`` replaces those of a file, or with None leaves them out.
    """
    with Server(("127.0.0.1", 0), Files) as server:
        server.folder, server.sent, server.ranges = folder, collections.Counter(), True
        server.fault, server.url = lambda name: None, f"http://127.0.0.1:{server.server_port}"
        server.asked, server.headers, server.closing = [], {}, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@contextlib.contextmanager
def s3_bucket():
    """A URL and its options: on moto, or on the server of yours that FEEDLINE_TEST_S3 names."""
    import s3fs
    from moto.server import ThreadedMotoServer

    with contextlib.ExitStack() as stack:
        if not (endpoint := os.environ.get("FEEDLINE_TEST_S3")):
            server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
            server.start()
            stack.callback(server.stop)
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
        system = s3fs.S3FileSystem(**options, use_listings_cache=False)
        bucket = f"b{uuid.uuid4().hex}"
        system.call_s3("create_bucket", Bucket=bucket)
        yield f"s3://{bucket}", options, system
