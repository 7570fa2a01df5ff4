"""What must be true of an address before a server binds it."""

import ipaddress
import socket
from pathlib import Path

from omni.errors import LaunchError


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:  # "*", or the name of an interface or a host
        return False


def ipc_path(address: str) -> Path | None:
    return Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None


def bindable(address: str, *, may_leave_loopback: bool) -> str:
    if path := ipc_path(address):
        _check_unused(path)
        return address
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not address.startswith("tcp://") or not host or not (port == "*" or (port.isdecimal() and int(port) < 65536)):
        raise LaunchError(f"--zmq {address} is no address: write tcp://HOST:PORT or ipc://PATH")
    if not is_loopback(host) and not may_leave_loopback:
        raise LaunchError(f"--zmq {address} is open to the network: add --zmq-keys (see `omni keygen`) or --insecure")
    return f"tcp://127.0.0.1:{port}" if host == "localhost" else address


def _check_unused(path: Path) -> None:
    # ZMQ would unlink whatever is there: a user's file, or a live server's socket.
    if path.exists() and not path.is_socket():
        raise LaunchError(f"can't serve on ipc://{path}: that file exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        if path.exists() and probe.connect_ex(str(path)) == 0:
            raise LaunchError(f"can't serve on ipc://{path}: Address already in use. Choose another with --zmq")
