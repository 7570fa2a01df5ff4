"""Sampling for a model that speaks: each row yields a frame, and each request the sound that is then due."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from omni.models.speech.speaker import FrameStep, Speaker
from omni.options.sampling import GREEDY_BELOW, bad_logits_message
from omni.runner.sampler import SampledRows, Sampler
from scheduling.batch import StepResult

_SALT_STRIDE = np.uint64(0x9E3779B97F4A7C15)  # odd and large, so that no salt gives a nearby seed's noise


class _Draw:
    def __init__(self, sampler: Sampler, sampled: SampledRows, errors: dict[str, str]) -> None:
        self._sampler, self._sampled, self._errors = sampler, sampled, errors
        self.options = sampled.options

    def tokens(self, logits: Tensor) -> Tensor:
        return self._sampler.sample(logits, self._sampled, self._errors)

    def codes(self, logits: Tensor, salt: int, settings: Mapping[str, float] = {}) -> Tensor:
        count, flat = len(logits), logits.view(-1, logits.shape[-1])
        owners, columns = np.divmod(np.arange(len(flat)), len(flat) // count)
        rows = self._sampled.take(owners)
        rows.options["seed"] += (salt + columns).astype(np.uint64) * _SALT_STRIDE
        is_drawn = rows.options["temperature"] >= GREEDY_BELOW
        for name, value in settings.items():
            rows.options[name][is_drawn] = value
        return self._sampler.choose(flat, rows).view(logits.shape[:-1])

    def normal(self, width: int) -> np.ndarray:
        keys = zip(self.options["seed"].tolist(), self._sampled.lengths.tolist(), strict=True)
        return np.stack([np.random.default_rng(key).standard_normal(width, np.float32) for key in keys])


def speak(
    speaker: Speaker,
    sampler: Sampler,
    sampled: SampledRows,
    rows: np.ndarray,
    states: Tensor,
    logits: Tensor,
    result: StepResult,
) -> None:
    """Fills in the result. The next step's input is made of these frames, so the host waits for the device here."""
    computations = sampled.computations.tolist()
    utterances = [each.utterance for each in computations]
    for row in logits[:, 0].isnan().nonzero()[:, 0].tolist():
        position = int(sampled.lengths[row]) - 1 - computations[row].origin
        result.errors[computations[row].request_id] = bad_logits_message(position)
    num_left = (
        np.array([each.num_prompt_tokens + each.sampling.max_tokens - 1 for each in computations]) - sampled.lengths
    )
    draw = _Draw(sampler, sampled, result.errors)
    frames = speaker.next_frames(FrameStep(utterances, rows, states, logits, num_left, draw))
    result.token_ids = [utterance.take(frame) for utterance, frame in zip(utterances, frames, strict=True)]
    for computation, token_id, left in zip(computations, result.token_ids, num_left, strict=True):
        computation.token_ids.append(token_id)
        computation.utterance.stream.has_ended = token_id in speaker.stop_token_ids or not left
    sound = [each for each in computations if each.request_id not in result.errors]
    for computation, piece in zip(sound, speaker.codec.decode([each.utterance.stream for each in sound]), strict=True):
        if piece is not None:
            result.data[computation.request_id], result.sample_rate = piece.data, speaker.info.sample_rate
