"""The start-up check that packing, chunking and paging leave a model's results as they were."""

from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omni.kernels.interface import BLOCK_SIZE, PagedBatch
from omni.models.config import UnsupportedError
from omni.models.interface import Decoder

_LENGTH = 20  # positions in each of the two sequences: enough to cross a page
_PAGES = [[3, 0], [1, 2]]
# Each step's range of positions, for the first sequence and the second: a prefill, chunks, and single rows.
_STEPS = [((0, 4), (0, 2)), ((4, 5), (2, 11)), ((5, 19), (11, 12)), ((19, 20), (12, 20))]
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # of a row's norm
# Rounding can send the odd row to another expert. A real fault spreads to most rows, through attention.
_SHARE_OF_ROWS = 0.75


class _Recorder:
    edited_layers = ()

    def __init__(self) -> None:
        self.layers: list[Tensor] = []

    def __call__(self, layer: int, rows: Tensor) -> None:
        self.layers.append(rows.clone())


class ParityCheck:
    def __init__(self, model: PreTrainedModel) -> None:
        """Record the plain forward pass of two sequences."""
        vocab_size = model.config.get_text_config().vocab_size
        # Special tokens, such as image placeholders, tend to sit at the end of a vocabulary.
        token_ids = torch.randint(vocab_size // 2, (2, _LENGTH), generator=torch.Generator().manual_seed(0))
        self._token_ids = token_ids.to(model.device)
        output = model(self._token_ids, output_hidden_states=True, use_cache=False)
        *entering, final = output.hidden_states
        self._expected = _name_results(entering, final, output.logits)

    def verify(self, decoder: Decoder) -> None:
        decoder.allocate_cache(sum(map(len, _PAGES)))
        errors: dict[str, list[Tensor]] = {name: [] for name in self._expected}
        for step in _STEPS:
            batch, recorder = _batch(step, self._token_ids.device), _Recorder()
            final = decoder.forward(decoder.embed(_pack(self._token_ids, step).int()), batch, recorder)
            results = _name_results(recorder.layers[:-2], final, decoder.logits(final))
            for name, whole in self._expected.items():
                expected = _pack(whole, step).float()
                errors[name].append((results[name] - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12))
        tolerance = _TOLERANCES[final.dtype]
        for name, parts in errors.items():
            error = torch.cat(parts).quantile(_SHARE_OF_ROWS).item()
            if not error <= tolerance:  # written so that NaN fails
                raise UnsupportedError(
                    f"it failed the start-up parity check: on packed, paged batches in {final.dtype}, {name} differs "
                    f"from the plain forward pass by {error:.2g} of a row's norm, and {tolerance} is allowed"
                )


def _name_results(entering: list[Tensor], final: Tensor, logits: Tensor) -> dict[str, Tensor]:
    layers = {f"layer {layer}": rows for layer, rows in enumerate(entering)}
    return layers | {"the final layer": final, "the LM head's output": logits}


def _pack(sequences: Tensor, step: tuple[tuple[int, int], ...]) -> Tensor:
    return torch.cat([sequence[start:end] for sequence, (start, end) in zip(sequences, step, strict=True)])


def _batch(step: tuple[tuple[int, int], ...], device: torch.device) -> PagedBatch:
    def tensor(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    slots = [[page * BLOCK_SIZE + offset for page in pages for offset in range(BLOCK_SIZE)] for pages in _PAGES]
    lengths = [end - start for start, end in step]
    return PagedBatch(
        positions=_pack(tensor([range(_LENGTH)] * 2), step),
        slots=_pack(tensor(slots), step),
        query_starts=tensor([0, *accumulate(lengths)]),
        context_lens=tensor([end for _, end in step]),
        block_tables=tensor(_PAGES),
        max_query_len=max(lengths),
    )
