"""The process that owns SGLang: it passes requests in and tokens out, and takes SGLang's processes down with it."""

import asyncio
import math
import multiprocessing.connection
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from omni.backends.sglang import arguments, engine
from omni.backends.sglang.relay_messages import (
    LAUNCH_VARIABLE,
    LEAST_LOGIT,
    Cancel,
    Command,
    Launch,
    Reply,
    StartRequest,
    Update,
    Updates,
)
from omni.errors import LaunchError
from omni.runtime.process import run_child
from omni.transport import framing
from scheduling.batch import Logprobs


class Relay:
    def __init__(self, launch: Launch, runtime: engine.Runtime) -> None:
        self._runtime = runtime
        self._commands = zmq.asyncio.Context().socket(zmq.PULL)
        self._commands.bind(launch.commands_address)
        self._events = zmq.Context().socket(zmq.PUSH)
        self._events.sndhwm = 0  # tokens are small, and waiting here would stop SGLang's own loop
        self._events.connect(launch.events_address)
        self._unsent: list[Update] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            command = framing.decode(await self._commands.recv_multipart(), Command)
            if isinstance(command, Cancel):
                self._runtime.abort(command.request_id)
            elif isinstance(command, StartRequest):
                task = asyncio.create_task(self._follow(command))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            else:  # no later request may overtake it
                reply = Reply(command.number, await self._runtime.tell_ranks(command))
                self._events.send_multipart(framing.encode(reply))

    async def _follow(self, order: StartRequest) -> None:
        prompt_logprobs = order.prompt_logprobs
        try:
            async for reply in await self._runtime.generate(order):
                meta = reply["meta_info"]
                reason = meta["finish_reason"]
                if reason is not None and reason["type"] == "abort":
                    raise RuntimeError(reason["message"])
                if meta["prompt_tokens"] != len(order.token_ids):
                    raise RuntimeError(f"it made {meta['prompt_tokens']} tokens of a prompt of {len(order.token_ids)}")
                update = Update(order.request_id, reply["output_ids"], ended=reason is not None)
                if order.logprobs is not None:
                    update.logprobs = _logprobs(meta, "output", order.logprobs)
                if prompt_logprobs is not None:
                    update.prompt_logprobs, prompt_logprobs = _logprobs(meta, "input", prompt_logprobs), None
                self._send(update)
        except Exception as error:
            self._runtime.abort(order.request_id)
            self._send(Update(order.request_id, ended=True, error=f"SGLang failed the request: {error}"))

    def _send(self, update: Update) -> None:
        """The requests of one step wake together, so their updates go in one message."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(update)

    def _flush(self) -> None:
        updates, self._unsent = self._unsent, []
        self._events.send_multipart(framing.encode(Updates(updates)))


def _logprobs(meta: dict[str, Any], side: str, top_count: int) -> list[Logprobs]:
    """SGLang lists `(logprob, token id, text)` apart for the token itself, the top few and the listed ids."""
    own = meta[f"{side}_token_logprobs"]
    tops, listed = (meta.get(f"{side}_{kind}_logprobs") or [None] * len(own) for kind in ("top", "token_ids"))
    first = int(side == "input")  # nothing predicts a prompt's first token
    return [
        {
            token_id: -math.inf if value <= LEAST_LOGIT else value
            for value, token_id, _ in (token, *(top or ())[:top_count], *(others or ()))
        }
        for token, top, others in list(zip(own, tops, listed, strict=True))[first:]
    ]


def _end_with_first_child() -> None:
    multiprocessing.connection.wait([child.sentinel for child in multiprocessing.active_children()])
    _end()


def _end() -> None:
    """SGLang's processes are in this one's group. They ignore gentler signals while they wait for each other."""
    if LAUNCH_VARIABLE in os.environ:
        shutil.rmtree(Launch.from_environment().socket_folder, ignore_errors=True)
    sys.stderr.flush()
    os.killpg(os.getpid(), signal.SIGKILL)


def main(settings: dict[str, Any], ready: Callable[[Any], None]) -> None:
    from omni.runner.torch_device import resolve_device  # slow, and each of SGLang's processes imports this module

    launch = msgspec.convert(settings, Launch)
    os.environ[LAUNCH_VARIABLE] = msgspec.json.encode(launch).decode()
    # SGLang's own sockets go there too, out of other users' reach.
    tempfile.tempdir = launch.socket_folder
    device = resolve_device(launch.config.device)
    is_alone = arguments.passed_settings(launch.config).get("nnodes", "1") == "1"
    engine.prepare_environment(device == "cpu", f"{launch.socket_folder}/ranks" if is_alone else None)
    argv = arguments.command_line(launch, device, engine.launcher_flags())
    try:
        runtime = engine.Runtime(argv)
    except SystemExit:
        raise LaunchError("SGLang's launcher refused a value of --sglang-arg: its message is above") from None
    except Exception as error:
        raise LaunchError(f"SGLang failed to start: {' '.join(str(error).split())}") from None
    if runtime.is_head:
        threading.Thread(target=_end_with_first_child, daemon=True).start()
        relay = Relay(launch, runtime)
        ready(runtime.limits(device))
        runtime.loop.run_until_complete(relay.run())
    else:
        ready(None)
        _end_with_first_child()


if __name__ == "__main__":
    try:
        run_child(main)
    except Exception:
        traceback.print_exc()
    finally:
        _end()
