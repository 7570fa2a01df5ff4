"""Who can reach a server's socket: the addresses that it may bind, and CURVE keys."""

import ipaddress
import os
import socket
from pathlib import Path

import zmq
import zmq.auth
from zmq.auth.thread import ThreadAuthenticator

from omni.errors import LaunchError, OmniError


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


def generate_keys(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if existing := sorted(folder.glob("*.key*")):
        raise OmniError(f"{existing[0]} exists, and keys are never overwritten: choose another folder")
    umask = os.umask(0o077)
    try:
        for name in ("server", "client"):
            zmq.auth.create_certificates(folder, name)
    finally:
        os.umask(umask)


def secure_server(socket: zmq.Socket, folder: Path) -> ThreadAuthenticator:
    """Admits every client whose public key is in the folder. The caller stops the authenticator."""
    socket.curve_publickey, socket.curve_secretkey = _load(folder / "server.key_secret", secret=True)
    socket.curve_server = True
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    authenticator.configure_curve(location=folder)
    return authenticator


def client_options(folder: Path) -> dict[int, bytes]:
    public, secret = _load(folder / "client.key_secret", secret=True)
    server, _ = _load(folder / "server.key", secret=False)
    return {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret, zmq.CURVE_SERVERKEY: server}


def _load(path: Path, *, secret: bool) -> tuple[bytes, bytes]:
    try:
        public_key, secret_key = zmq.auth.load_certificate(path)
    except (OSError, ValueError) as error:
        raise LaunchError(f"can't read the key {path} ({error}): `omni keygen DIR` makes the keys") from None
    if len(public_key) != 40 or (secret and len(secret_key or b"") != 40):
        raise LaunchError(f"{path} holds no complete CURVE key: `omni keygen DIR` makes the keys")
    return public_key, secret_key or b""
