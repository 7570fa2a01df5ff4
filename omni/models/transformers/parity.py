"""The start-up check that packing, chunking, paging and snapshots leave a model's results as they were."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from omni.kernels.interface import BLOCK_SIZE, PagedBatch, SequenceSpan
from omni.models.adapters import AdapterTrial
from omni.models.config import UnsupportedError
from omni.models.interface import Decoder, NoVisitor, with_media
from omni.models.live_weights import LiveWeights
from omni.models.transformers.points import input_of
from omni.program.sites import layer_site, split_site
from omni.program.source import Source

Step = tuple[range, range]  # the positions of the first sequence, and of the second

_LENGTH = 24  # of each of the two sequences: enough to cross a page
_NUM_EMBEDDED = 4  # few, since Gemma 4 finds their ids by comparing each with its whole table at once
_PAGES = [[3, 0], [1, 2]]
# Prefills, chunks and single rows, in each pairing.
_EDGES = [0, 4, 5, 6, 7, 20, 23, 24], [0, 1, 11, 12, 13, 14, 17, 24]
_STEPS = [(range(*first), range(*second)) for first, second in zip(*map(pairwise, _EDGES), strict=True)]
_WHOLE = [(range(_LENGTH), range(_LENGTH))]
_UNEVEN = range(_LENGTH - 9), range(_LENGTH)
_SITE_COLUMNS = 64  # that are compared: a large model's sites would take gigabytes whole
_FINAL, _LOGITS = "the final layer", "the LM head's output"
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # of a row's norm
# Rounding can send the odd row to another expert. A real fault spreads to most rows, through attention.
_SHARES_OF_ROWS = {torch.float32: 0.95, torch.float16: 0.75, torch.bfloat16: 0.75}


class _Recorder:
    """Keeps every layer whole, and some columns of each of the `sites`. It halves the rows of the `edited` ones."""

    def __init__(self, sites: Collection[str], edited: Collection[str]) -> None:
        self.sites, self.edited = sites, edited
        self.parts: dict[str, list[Tensor]] = defaultdict(list)

    def visit(self, site: str, rows: Tensor, first_row: int = 0) -> Tensor:
        if site in self.edited:
            rows /= 2
        stride = 1 + rows.shape[1] // _SITE_COLUMNS if site in self.sites else 1
        self.parts[site].append(rows[:, ::stride].clone())
        return rows


class Trials:
    """Runs two sequences through a decoder."""

    whole_lengths = len(_UNEVEN[0]), len(_UNEVEN[1])

    def __init__(self, model: PreTrainedModel, source: Source | None = None) -> None:
        """Both of an encoder-decoder's have this `source`."""
        self._source = source
        vocab_size, self._dtype = len(model.get_input_embeddings().get_parameter("weight")), model.dtype
        # Special tokens, such as image placeholders, tend to sit at either end of a vocabulary.
        generator = torch.Generator().manual_seed(0)
        token_ids = torch.randint(vocab_size // 8, vocab_size // 2, (2, _LENGTH), generator=generator)
        self._token_ids = token_ids.to(model.device)

    @property
    def whole_prompts(self) -> list[Tensor]:
        """For an encoder, which reads no prompt in parts."""
        return [token_ids[: len(own)] for token_ids, own in zip(self._token_ids, _UNEVEN, strict=True)]

    def sites_steady_in_packs(self, encoder: Decoder, sites: set[str]) -> list[str]:
        """As `steady_sites`, for an encoder: a prompt's rows must not depend on the length of its neighbour."""
        first, second = (self._run(encoder, self._token_ids, [step], sites)[0][1] for step in (_UNEVEN, *_WHOLE))

        def is_steady(site: str) -> bool:
            one, other = first[site], second[site]
            fits = (len(one), len(other), one.shape[1]) == (sum(map(len, _UNEVEN)), 2 * _LENGTH, other.shape[1])
            return fits and bool(_errors(one[-_LENGTH:], other[-_LENGTH:]).max() <= _TOLERANCES[self._dtype])

        return [site for site in first if site not in sites or is_steady(site)]

    def steady_sites(self, decoder: Decoder, sites: set[str]) -> list[str]:
        """For a decoder that passed: its layers, and the sites whose rows and edits don't depend on how a sequence is
        cut and packed. They are in the order in which it reaches them."""
        cached = {site for site in sites if (split_site(site) or [None])[0] in ("k", "value")}
        for edited in cached, set():  # an edit of keys or values must last, and a model's own cache may not keep it
            with contextlib.suppress(Exception):  # a model's code can raise anything
                ((_, whole, _),) = self._run(decoder, self._token_ids, _WHOLE, sites, edited)
                steps = self._run(decoder, self._token_ids, _STEPS, sites, edited)
                steady = {site for site in whole if self._is_steady(site, whole[site], steps)}
                if layer_site(decoder.num_layers + 1) in steady:
                    return [site for site in whole if site not in sites or site in steady - (cached - edited)]
        return list(map(layer_site, range(decoder.num_layers + 1)))

    def layers(self, decoder: Decoder, lengths: tuple[int, int]) -> tuple[Tensor, list[Tensor]]:
        """The packed token ids of two prompts, and their rows at every layer."""
        step = range(lengths[0]), range(lengths[1])
        ((_, layers, _),) = self._run(decoder, self._token_ids, [step])
        return _pack(self._token_ids, step).int(), list(layers.values())

    def products_that_follow_rows(self, decoder: Decoder, live: LiveWeights) -> dict[Any, bool]:
        """An adapter can tell whose rows it has only in those. An expert's, for one, come sorted."""
        fits: dict[Any, bool] = {}
        for step in (range(3), range(11)), (range(1), range(1)):
            with live.adapting(AdapterTrial(fits, sum(map(len, step)))):
                self._run(decoder, self._token_ids, [step])
        return fits

    def _is_steady(self, site: str, whole: Tensor, steps: Sequence[tuple[Step, dict[str, Tensor], Tensor]]) -> bool:
        if len(whole) != 2 * _LENGTH or any(len(rows.get(site, ())) != sum(map(len, step)) for step, rows, _ in steps):
            return False
        expected = torch.cat([_pack(whole.unflatten(0, (2, _LENGTH)), step) for step, _, _ in steps])
        errors = _errors(torch.cat([rows[site] for _, rows, _ in steps]), expected)
        return bool(errors.quantile(_SHARES_OF_ROWS[self._dtype]) <= _TOLERANCES[self._dtype])

    def _run(
        self,
        decoder: Decoder,
        token_ids: Tensor,
        steps: Sequence[Step] = _STEPS,
        sites: Collection[str] = (),
        edited: Collection[str] = (),
    ) -> list[tuple[Step, dict[str, Tensor], Tensor]]:
        """Each step, its layers and its final rows. The inputs are the real ids' embeddings, whatever these are."""
        origin = self._source.origin if self._source else 0
        first_pages = torch.arange(2 * origin // BLOCK_SIZE).view(-1, 2).T + sum(map(len, _PAGES))
        tables = torch.cat([first_pages, torch.tensor(_PAGES)], dim=1).to(token_ids.device)
        decoder.allocate_cache(tables.numel())
        if origin:
            spans, ids = [SequenceSpan(0, origin, offset) for offset in (0, origin)], tables.new_zeros(2 * origin).int()
            decoder.forward(decoder.embed(ids), self._batch(spans, tables, ids), NoVisitor())
        indices, results = [2, 0], []
        if (recurrent := decoder.recurrent) is not None:
            recurrent.allocate(3)
            for index in indices:
                recurrent.copy(None, index)
        for number, step in enumerate(steps):
            if recurrent is not None and number == 3:  # the first sequence goes on from a snapshot
                recurrent.copy(indices[0], 1)
                recurrent.copy(None, indices[0])
                indices[0] = 1
            offsets = 0, len(step[0])
            spans = [SequenceSpan(origin + step[at].start, len(step[at]), offsets[at], indices[at]) for at in (0, 1)]
            batch, recorder = self._batch(spans, tables, _pack(token_ids, step).int()), _Recorder(sites, edited)
            final = decoder.forward(decoder.embed(_pack(self._token_ids, step).int()), batch, recorder)
            results.append((step, {site: torch.cat(parts) for site, parts in recorder.parts.items()}, final))
        return results

    def _batch(self, spans: Sequence[SequenceSpan], tables: Tensor, token_ids: Tensor) -> PagedBatch:
        batch = PagedBatch.of(spans, tables, token_ids)
        return with_media(batch, sources={span.offset: self._source for span in spans}) if self._source else batch


class ParityCheck(Trials):
    def __init__(
        self, model: PreTrainedModel, blocks: Sequence[nn.Module], body: nn.Module, source: Source | None = None
    ) -> None:
        """Record the plain forward pass, before anything changes the model."""
        super().__init__(model, source)
        first, second = (_forward(model, blocks, body, each) for each in self._token_ids)
        start = model(input_ids=self._token_ids[:1, : _LENGTH // 2], use_cache=False).logits[0]
        if not self._is_close(start, first[_LOGITS][: len(start)]):
            raise UnsupportedError("it is not causal: its rows change with the tokens that follow them")
        head = model.get_output_embeddings()
        # Whether its logits are a plain product of its final rows, with no scale, cap or mask.
        has_bias = hasattr(model, "final_logits_bias")  # BART's, which may be all 0 until an update
        self.has_bare_head = not has_bias and _is_product(head, first[_FINAL], first[_LOGITS])
        self._expected = {name: torch.stack([rows, second[name]]) for name, rows in first.items()}
        try:
            rows = model.get_input_embeddings()(self._token_ids[:1, :_NUM_EMBEDDED])
            given = model(inputs_embeds=rows, use_cache=False)
            self._takes_embeddings = self._is_close(given.logits[0], first[_LOGITS][:_NUM_EMBEDDED])
        except Exception:  # whatever a model raises that needs its ids
            self._takes_embeddings = False

    def verify(self, decoder: Decoder) -> float:
        """As `check_close`, over every layer and the logits."""
        steps = self._run(decoder, self._token_ids)
        results = [_named(list(layers.values()), decoder.logits(final)) for _, layers, final in steps]
        return max(
            check_close(
                "in chunks",
                name,
                torch.cat([each[name] for each in results]),
                torch.cat([_pack(whole, step) for step, _, _ in steps]),
                self._dtype,
            )
            for name, whole in self._expected.items()
        )

    def refusals(self, decoder: Decoder) -> dict[str, str]:
        """For a decoder that passed: the options that it would get wrong, and why."""
        step, layers, final = self._run(decoder, torch.zeros_like(self._token_ids), _STEPS[:1])[0]
        refusals = {}
        expected = _pack(self._expected[_LOGITS], step)
        if not (self._takes_embeddings and self._is_close(decoder.logits(final), expected)):
            refusals["prompt_embeds"] = "this model reads its token ids beside their embeddings"
        if decoder.embed(self._token_ids[0].int()).shape[1] != decoder.hidden_size:
            refusals["prompt_embeds"] = "this model's embeddings are not as wide as its layers"
        try:
            has_lens = self._is_close(decoder.final_norm(layers[layer_site(decoder.num_layers)].to(final.dtype)), final)
        except Exception:  # whatever a module raises that takes more than rows
            has_lens = False
        if not has_lens:
            refusals["lens"] = "more than a norm lies between this model's last block and its LM head"
        return refusals

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        return bool(_errors(actual, expected).median() <= _TOLERANCES[self._dtype])


def check_close(how: str, name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The largest error of a row, as a share of its norm. Raises an `UnsupportedError` if rows are too far off."""
    errors = _errors(actual, expected)
    error = errors.quantile(_SHARES_OF_ROWS[dtype]).item()
    if not error <= _TOLERANCES[dtype]:  # written so that NaN fails
        raise UnsupportedError(
            f"it failed the start-up parity check: {how}, in {dtype}, {name} differs from the plain forward pass by "
            f"{error:.2g} of a row's norm, and {_TOLERANCES[dtype]} is allowed"
        )
    return errors.max().item()


def _forward(model: nn.Module, blocks: Sequence[nn.Module], body: nn.Module, token_ids: Tensor) -> dict[str, Tensor]:
    """By hooks, since not every model's `hidden_states` begins with the embeddings, and none has layer L."""
    entering: list[Tensor] = []
    leaving: list[Tensor] = []

    def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
        entering.append(input_of(args, kwargs)[0].clone())

    def leave(_: nn.Module, args: Any, output: Any) -> None:
        leaving[:] = [*leaving[-1:], (output if isinstance(output, Tensor) else output[0])[0].clone()]

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
        for module in (*blocks, body):
            hooks.enter_context(module.register_forward_hook(leave))
        logits = model(input_ids=token_ids[None], use_cache=False).logits[0]
    return _named(entering + leaving, logits)


def _is_product(head: Any, final: Tensor, logits: Tensor) -> bool:
    is_linear = type(head) is nn.Linear and head.in_features == final.shape[1] and head.weight.dtype == final.dtype
    return is_linear and head(final[None])[0].to(logits.dtype).equal(logits)


def _named(layers: list[Tensor], logits: Tensor) -> dict[str, Tensor]:
    numbered = {f"layer {layer}": rows for layer, rows in enumerate(layers[:-1])}
    return numbered | {_FINAL: layers[-1], _LOGITS: logits}


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    # A model may mask logits with minus infinity, or the least float.
    actual, expected = (torch.where(expected < -1e30, 0, each.float()) for each in (actual, expected))
    return (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)


def _pack(sequences: Tensor, step: Step) -> Tensor:
    return torch.cat([sequence[each.start : each.stop] for sequence, each in zip(sequences, step, strict=True)])
