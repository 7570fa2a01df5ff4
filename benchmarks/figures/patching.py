"""The map of examples/patch_map.py, against nnsight with each layer's patches in one batch."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

import nnsight
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.reporting import Table, ratio, spread
from benchmarks.servers import Bench
from benchmarks.timing import in_turns, seconds
from examples.patch_map import SENTENCE, SOURCE, STORY, TARGET, patch_map
from omni.config import DEFAULT_MODEL


@torch.no_grad()
def by_nnsight(
    model: nnsight.NNsight, source: list[int], target: list[int], names: list[int], layers: Sequence[int]
) -> np.ndarray:
    positions = torch.arange(int(np.flatnonzero(np.not_equal(source, target))[0]), len(source))
    options, states, differences = {"use_cache": False, "logits_to_keep": 1}, [], []
    with model.trace(torch.tensor([source, target]), **options):
        for layer in layers:
            states.append(model.model.layers[layer].input[0, positions])
        differences.append(model.lm_head.output[:, -1, names].diff())
    for layer, rows in zip(layers, states, strict=True):
        with model.trace(torch.tensor([target] * len(positions)), **options):
            model.model.layers[layer].input[torch.arange(len(positions)), positions] = rows
            differences.append(model.lm_head.output[:, -1, names].diff())
    whole, none = differences[0]
    return ((torch.cat(differences[1:], dim=1).T - none) / (whole - none)).numpy()


def measure(bench: Bench) -> Iterator[Table]:
    engine = bench.smollm
    model = nnsight.NNsight(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32))
    names = [engine.tokenize(name, add_special_tokens=False)[0] for name in (TARGET, SOURCE)]
    layers = range(engine.info().num_layers)
    sides = partial(patch_map, engine, layers=layers), partial(by_nnsight, model, names=names, layers=layers)

    def compare(context: str) -> list[str]:
        numbers, maps = [count(), count()], [[], []]

        def draw(side: int) -> float:
            first = next(numbers[side])  # so that each round starts from a cold cache
            prompts = [engine.tokenize(f"{first}\n{context}{SENTENCE.format(name)}") for name in (SOURCE, TARGET)]
            return seconds(lambda: maps[side].append(sides[side](*prompts)))

        ours, theirs = in_turns({side: partial(draw, side) for side in (0, 1)}, bench.rounds, warm_up=False).values()
        np.testing.assert_allclose(*maps, atol=2e-3)
        return [spread(ours, " s"), ratio(theirs, ours)]

    rows = [["A sentence after a shared story", *compare(STORY)], ["The sentence alone", *compare("")]]
    yield Table("patching", ["a map of 150 patches", "ours", "our speed over nnsight's"], rows)
