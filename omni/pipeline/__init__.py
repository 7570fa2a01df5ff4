"""Stages that stream into each other, each in its own process. Importing this module doesn't import torch."""

from omni.client.chunks import Chunk
from omni.pipeline.batcher import Batcher
from omni.pipeline.client import Pipeline
from omni.pipeline.stage import Request, Stage
from omni.pipeline.stages.generate import Generate
from omni.pipeline.stages.listening import DetectTurn
from omni.pipeline.stages.speak import Speak
from omni.pipeline.stages.synthesize import Synthesize
from omni.pipeline.stages.transcribe import Transcribe

__all__ = [
    "Batcher",
    "Chunk",
    "DetectTurn",
    "Generate",
    "Pipeline",
    "Request",
    "Speak",
    "Stage",
    "Synthesize",
    "Transcribe",
]
