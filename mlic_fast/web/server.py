"""Listening on a port, and answering there until a signal comes."""

import socket

import uvicorn
from fastapi import FastAPI

_MOST_CONNECTIONS = 128  # each may hold a request's body; a further one gets 503
_SECONDS_TO_FINISH = 10


def listening(host: str, port: int) -> socket.socket:
    """A port of 0 takes a free one."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        why = (error.strerror or str(error)).partition(" (")[0]
        raise OSError(f"cannot listen on {host}, port {port}: {why}") from error
    # Its connections inherit this. Without it, each small answer would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_of(app: FastAPI) -> uvicorn.Server:
    """At Ctrl-C or SIGTERM, its ``run`` finishes the requests under way and raises that signal."""
    limits = {
        "limit_concurrency": _MOST_CONNECTIONS,
        "timeout_graceful_shutdown": _SECONDS_TO_FINISH,
    }
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", **limits))  # type: ignore[arg-type]
