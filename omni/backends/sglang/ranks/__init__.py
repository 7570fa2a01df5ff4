"""What runs inside SGLang's scheduler, alike on every rank."""

import os

from omni.backends.sglang.relay_messages import LAUNCH_VARIABLE, Launch


def register() -> None:
    """SGLang's entry point. It does nothing in an SGLang that omni-serve didn't start."""
    if LAUNCH_VARIABLE in os.environ:
        from omni.backends.sglang.ranks.hooks import register_hooks
        from omni.backends.sglang.ranks.plugin import Plugin

        register_hooks(Plugin(Launch.from_environment()))
