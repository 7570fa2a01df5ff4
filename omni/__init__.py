"""A model server that streams hidden states. This module is the client's API, and doesn't import torch."""

from omni import programs
from omni.client.async_client import AsyncClient
from omni.client.chunks import Chunk, Result
from omni.client.client import Client
from omni.client.engine import Engine
from omni.client.stream import AsyncStream, Stream
from omni.errors import (
    ForbiddenError,
    LaunchError,
    OmniError,
    ProgramError,
    PromptTooLongError,
    RequestError,
    ServerError,
    StateOverflowError,
    UnavailableError,
)
from omni.harvest import load_states
from omni.loadables.features import Features
from omni.loadables.lora import Lora
from omni.options.guide import Guide
from omni.program.program import Program
from omni.program.steer import Clamp, Steer
from scheduling.capture import Capture
from scheduling.delivery.chunks import ToolCall

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Capture",
    "Chunk",
    "Clamp",
    "Client",
    "Engine",
    "Features",
    "ForbiddenError",
    "Guide",
    "LaunchError",
    "Lora",
    "OmniError",
    "Program",
    "ProgramError",
    "PromptTooLongError",
    "RequestError",
    "Result",
    "ServerError",
    "StateOverflowError",
    "Steer",
    "Stream",
    "ToolCall",
    "UnavailableError",
    "load_states",
    "programs",
]
