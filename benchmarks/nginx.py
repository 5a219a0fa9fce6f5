"""A real server on loopback, which answers as a web server and as S3 does."""

import contextlib
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

_ECHO = Path("/usr/lib/nginx/modules/ngx_http_echo_module.so")
_CONFIG = """
load_module {echo};
daemon off; master_process off; pid {home}/pid; error_log {home}/errors;
events {{ worker_connections 4096; }}
http {{
    log_format sizes '$body_bytes_sent'; access_log {log};
    sendfile on; keepalive_requests 1000000; root {root};
    client_body_temp_path {home}; proxy_temp_path {home}; fastcgi_temp_path {home};
    uwsgi_temp_path {home}; scgi_temp_path {home};
    server {{
        listen 127.0.0.1:{port} backlog=2048;
        location / {{ {delay} }}
        location @file {{ }}
    }}
}}
"""


@contextlib.contextmanager
def serving(root: Path, latency: float, log: Path | None = None) -> Iterator[str]:
    """Gives its URL. Each answer begins after ``latency`` seconds, and signatures are ignored.

    ``log`` gets a line with the size of each.
    """
    if not ((program := shutil.which("nginx")) and _ECHO.exists()):
        raise RuntimeError("this suite needs nginx with its echo module: apt install nginx-light")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (home := root / f".nginx-{port}").mkdir()
    delay = f"echo_sleep {latency}; echo_exec @file;" if latency else ""
    logging = f"{log} sizes" if log else "off"
    text = _CONFIG.format(echo=_ECHO, home=home, root=root, port=port, delay=delay, log=logging)
    (home / "config").write_text(text)
    with subprocess.Popen([program, "-e", home / "errors", "-c", home / "config"]) as server:
        try:
            while not (home / "pid").exists():
                if server.poll() is not None:
                    raise RuntimeError((home / "errors").read_text())
                time.sleep(0.01)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
