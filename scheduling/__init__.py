"""Batching, caching and output splitting as pure logic: no torch, no sockets, no model."""

from scheduling.batch import Batch, Span, StepResult
from scheduling.capture import Capture
from scheduling.output_processor import Output, OutputProcessor

__all__ = ["Batch", "Capture", "Output", "OutputProcessor", "Span", "StepResult"]
