"""What a key may not ask, whether the server is a model's or a pipeline's."""

from collections.abc import Mapping
from typing import Any

import msgspec

from omni.errors import RequestError
from omni.program.program import Program
from omni.transport.caller import Caller
from omni.transport.info import Info
from omni.transport.messages import Call, Privileged, Submit, UpdateWeights, Watch


def check_permitted(message: Submit | Watch | Call, info: Info) -> None:
    caller = message.caller
    if isinstance(message, Privileged):
        caller.check_admin("load, unload, update, pause, reset or read weights")
    if not caller.deny:
        return
    if isinstance(message, UpdateWeights):
        _check_options(caller, {"update_weights": True}, info)
    elif isinstance(message, Watch):
        _check_options(caller, msgspec.structs.asdict(message), info)
    elif isinstance(message, Submit):
        for options in msgspec.structs.asdict(message.options), *message.options.stage_options.values():
            _check_options(caller, options, info)


def _check_options(caller: Caller, options: Mapping[str, Any], info: Info) -> None:
    for name in caller.deny:
        value = options.get(name)
        if value if isinstance(value, list) else value is not None:
            raise RequestError(f"{name} is denied to the key {caller.name!r}")
    if "steer" in caller.deny and _may_edit(options.get("program"), info.seen_by(caller)):
        raise RequestError(f"a program that may edit counts as a steer, and steer is denied to the key {caller.name!r}")


def _may_edit(program: Any, info: Info) -> bool:
    """One in `stage_options` is still plain data, and one that only a later stage has loaded is unknown here."""
    if isinstance(program, str):
        return program not in info.programs or info.programs[program].edits
    return bool(program.edited) if isinstance(program, Program) else program is not None
