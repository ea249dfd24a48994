"""Binds the server's socket, and runs uvicorn and the engine loop until SIGINT or SIGTERM."""

import signal
import socket
import sys
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from kvcompact.errors import ConfigError
from kvcompact.serving.blocking import run_with_engine_loop
from kvcompact.serving.protocol import GenerationClient

SHUTDOWN_TIMEOUT_SECONDS = 5
# This exceeds the time that clients keep an idle connection, so the server never closes one that is being reused.
KEEP_ALIVE_SECONDS = 75
RESERVED_FILE_COUNT = 1024
_SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def bind_socket(host: str, port: int) -> socket.socket:
    """Reserve the address before the model loads. Connections are refused until the socket listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ConfigError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def raise_open_file_limit(max_requests: int) -> None:
    """Raise the soft limit, which is often 1,024 or 256. A request needs a socket, and a second one to an upstream."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        num_files = 2 * max_requests + RESERVED_FILE_COUNT
        if soft_limit != resource.RLIM_INFINITY and soft_limit < num_files:
            new_limit = num_files if hard_limit == resource.RLIM_INFINITY else min(num_files, hard_limit)
            with suppress(ValueError, OSError):  # macOS has a maximum below its hard limit.
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def run_server(app: ASGIApp, client: GenerationClient, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)

    def request_shutdown(*_: object) -> None:
        server.should_exit = True
        for signal_number in _SHUTDOWN_SIGNALS:  # A second signal ends the process immediately.
            signal.signal(signal_number, signal.SIG_DFL)

    for signal_number in _SHUTDOWN_SIGNALS:
        signal.signal(signal_number, request_shutdown)
    run_with_engine_loop(client, lambda: server.run([listener]))
