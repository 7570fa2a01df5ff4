"""Launches the server, and streams three layers of a reply to a client in this process."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from omni import Capture, Client

LAUNCH = Path(__file__).parent.parent / "launch.py"


def show_reply(address: str) -> None:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with Client(address) as client:  # waits while the model downloads and loads
        print(f"{'text':12} {'positions':10} norm of the last row at layers 0, 15 and final")
        for chunk in client.stream(question, capture=Capture(layers=[0, 15, "final"])):
            norms = "".join(f"{np.linalg.norm(rows[-1]):9.1f}" for rows in chunk.hidden.values())
            print(f"{chunk.text!r:12} {chunk.positions[0]:3} to {chunk.positions[-1]:3} {norms}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/demo"
        with subprocess.Popen([sys.executable, LAUNCH, "--zmq", address, "--no-http"]) as server:
            try:
                show_reply(address)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
