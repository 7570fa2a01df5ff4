"""CURVE keys: the server admits every client whose public key is in its folder."""

import os
from pathlib import Path

import zmq
import zmq.auth
from zmq.auth.thread import ThreadAuthenticator

from omni.errors import LaunchError, OmniError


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
    """The caller stops the authenticator."""
    socket.curve_publickey, socket.curve_secretkey = _load(folder / "server.key_secret", secret=True)
    socket.curve_server = True
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    authenticator.configure_curve(location=folder)
    return authenticator


def client_options(folder: Path, name: str = "client") -> dict[int, bytes]:
    public, secret = _load(folder / f"{name}.key_secret", secret=True)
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
