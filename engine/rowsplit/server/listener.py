"""The listening socket, and uvicorn on a thread of its own.

Invariant: the port is taken before the model loads, so a taken one fails at once, and `/health` answers
during the load. Signals stay with the main thread.
"""

import ipaddress
import socket
import threading

import uvicorn
from starlette.types import ASGIApp

from rowsplit.errors import InputError

_IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep one, so that they close it and never write to a closed one."""


def bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        # Clients that are given `localhost` all try IPv4, and not all try IPv6.
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listening = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host} port {port} ({cause}); choose another --host or --port."
        ) from None
    # Accepted sockets inherit this. Without it a token can wait 40 ms for the one before to be acknowledged.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


def is_exposed(listening: socket.socket) -> bool:
    return not ipaddress.ip_address(listening.getsockname()[0]).is_loopback


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Listener:
    def __init__(self, app: ASGIApp, listening: socket.socket) -> None:
        """Start answering. The socket is closed when that ends."""
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._ended = threading.Event()
        threading.Thread(target=self._serve, args=[listening], name="rowsplit-http", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended, after waiting at most so long."""
        return self._ended.wait(seconds)

    def drain(self) -> None:
        """Take no more connections, and end once the open responses have."""
        self._server.should_exit = True

    def _serve(self, listening: socket.socket) -> None:
        try:
            self._server.run([listening])
        finally:
            self._ended.set()
