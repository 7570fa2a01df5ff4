"""Common programs, and the functions beside numpy's that a program may call. Those work on plain arrays too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from omni.errors import ProgramError
from omni.loadables.features import Features
from omni.program import operations as op
from omni.program.autoencoder import activations, named_site, normalized
from omni.program.numpy_functions import run_or_trace, softmax, top_k
from omni.program.program import Program
from omni.program.tracing import Sites
from scheduling.capture import Layer, as_floats

__all__ = [
    "attention_probe",
    "cap",
    "decode",
    "encode",
    "exponential_average",
    "gated_steer",
    "mlp_probe",
    "moving_average",
    "norm_matched_steer",
    "sigmoid",
    "softmax",
    "splice",
    "top_k",
]

Positions = Sequence[int] | str
Rows = Any  # traced, or an array


def sigmoid(x: Rows) -> Rows:
    """`1 / (1 + exp(-x))`, in a form that can't overflow."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def moving_average(x: Rows, window: int) -> Rows:
    """The mean of each position and those before it, `window` in all. The first positions average as many as exist."""
    if not 1 <= window <= op.MAX_WINDOW:
        raise ProgramError(f"window is {window}: it must be from 1 to {op.MAX_WINDOW}")
    return run_or_trace(op.MovingAverage, x, window=int(window))


def exponential_average(x: Rows, decay: float) -> Rows:
    """The weighted mean of the positions so far, in which each weighs `decay` times as much as the next."""
    if not 0 <= decay <= 1:
        raise ProgramError(f"decay is {decay}: it must be from 0 to 1")
    return run_or_trace(op.Recurrence, decay, x) / run_or_trace(op.Recurrence, decay, np.ones_like(x))


def encode(features: Features, rows: Rows) -> Rows:
    """All the features of an autoencoder or a transcoder, as `[rows, n]`."""
    features.check()
    bias, threshold = (0 if each is None else each for each in (features.bias, features.threshold))
    return activations(normalized(rows, features.rms_eps) @ features.encoder + bias, threshold, features.top_k)


def decode(features: Features, values: Rows, rows: Rows = None) -> Rows:
    """Its output for these values of its features. A skip connection also needs the `rows` that were encoded."""
    if features.decoder is None:
        raise ProgramError("these features have no decoder")
    if features.skip is not None and rows is None:
        raise ProgramError("these features have a skip connection, so decode needs the rows that were encoded")
    output = values @ features.decoder + (0 if features.decoder_bias is None else features.decoder_bias)
    return output if features.skip is None else output + normalized(rows, features.rms_eps) @ features.skip


def norm_matched_steer(layer: Layer, vector: ArrayLike, strength: float = 1.0, positions: Positions = "all") -> Program:
    """Adds the direction of `vector`, at `strength` times each state's own norm."""
    step = _direction(vector) * strength

    def steer(sites: Sites) -> None:
        sites[layer] += np.linalg.norm(sites[layer], axis=-1, keepdims=True) * step

    return Program(steer, positions)


def cap(
    layer: Layer, vector: ArrayLike, low: float | None = None, high: float | None = None, positions: Positions = "all"
) -> Program:
    """Keeps each state's component along `vector` between `low` and `high`. The site "along" has it before the cap."""
    if low is None and high is None:
        raise ProgramError("cap needs low, high or both")
    direction = _direction(vector)

    def keep_within(sites: Sites) -> None:
        sites["along"] = along = sites[layer] @ direction[:, None]
        sites[layer] += (np.clip(along, low, high) - along) * direction

    return Program(keep_within, positions)


def gated_steer(
    layer: Layer,
    vector: ArrayLike,
    probe: ArrayLike,
    threshold: float = 0.0,
    probe_layer: Layer | None = None,
    positions: Positions = "all",
) -> Program:
    """Adds `vector` wherever `state @ probe` exceeds `threshold`. The site "gate" is 1 there, and elsewhere 0.

    The probe reads `probe_layer`, which may be an earlier site, and by default is `layer`.
    """

    def steer(sites: Sites) -> None:
        probed = sites[layer if probe_layer is None else probe_layer]
        sites["gate"] = gate = probed @ as_floats(probe).reshape(-1, 1) > threshold
        sites[layer] += gate * as_floats(vector)

    return Program(steer, positions)


def splice(features: Features, positions: Positions = "all") -> Program:
    """Puts an autoencoder's or a transcoder's output in place of the model's own rows, at the site that it names.

    The site "features" has all its features, and "error" has the model's own rows less the output.
    """
    if features.site is None or features.head is not None:
        raise ProgramError("splice needs features of a whole site: set their site, or call encode and decode yourself")
    source = named_site(features.site)
    target = source if features.output_site is None else named_site(features.output_site)

    def replace(sites: Sites) -> None:
        sites["features"] = values = encode(features, sites[source])
        output = decode(features, values, sites[source])
        sites["error"], sites[target] = sites[target] - output, output

    return Program(replace, positions)


def mlp_probe(layer: Layer, weights: Sequence[ArrayLike], biases: Sequence[ArrayLike], window: int = 1) -> Program:
    """The site "score" is the sigmoid of an MLP's output, averaged over the last `window` positions.

    Each weight is `[inputs, outputs]`, as in scikit-learn's `coefs_`. A ReLU follows each but the last.
    """
    if not len(weights) == len(biases) > 0:
        raise ProgramError(f"an MLP has a bias for each weight, and this has {len(biases)} for {len(weights)}")

    def probe(sites: Sites) -> None:
        rows = sites[layer] @ weights[0] + biases[0]
        for weight, bias in zip(weights[1:], biases[1:], strict=True):
            rows = np.maximum(rows, 0) @ weight + bias
        sites["score"] = sigmoid(rows) if window == 1 else moving_average(sigmoid(rows), window)

    return Program(probe)


def attention_probe(layer: Layer, query: ArrayLike, value: ArrayLike, bias: float = 0.0) -> Program:
    """The site "score" is `sigmoid(bias + softmax(states @ query) @ (states @ value))`, over the positions so far.

    `query` and `value` are `[width]`, or `[width, heads]` for heads whose results are summed.
    """
    queries, values = (each.reshape(len(each), -1) for each in map(as_floats, (query, value)))

    def probe(sites: Sites) -> None:
        logits = sites[layer] @ queries
        share = np.exp(logits - np.logaddexp.accumulate(logits))  # the newest position's, which can't overflow
        attended = run_or_trace(op.Recurrence, 1 - share, share * (sites[layer] @ values))
        sites["score"] = sigmoid(attended.sum(-1, keepdims=True) + bias)

    return Program(probe)


def _direction(vector: ArrayLike) -> np.ndarray:
    values = as_floats(vector)
    if values.size not in values.shape or not 0 < (norm := np.linalg.norm(values.astype(np.float64))) < np.inf:
        raise ProgramError(f"the vector must be one row that is finite and not zero: its shape is {list(values.shape)}")
    return np.asarray(values.ravel() / norm, np.float32)
