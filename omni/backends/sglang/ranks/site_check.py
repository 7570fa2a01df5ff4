"""The start-up check that decides which sites a model offers. It runs the model with noise for its stream."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from omni.backends.sglang.ranks.parts import Block, Decoder, apply_norm, num_padding, window_of
from omni.backends.sglang.ranks.points import Point, Visits, argument_named, shares_of, whole
from omni.program.attention import AttentionLayout
from omni.program.sites import HEADED_KINDS, SiteTable, layer_site, split_site, usual_place

TRIAL_ROWS = 2
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of the norm of a sum
_SPLIT_KINDS = (*HEADED_KINDS, "mlp_act")
_SUMMED_KINDS = ("attn_out", "mlp_out")
_ADDED_KINDS = (*_SUMMED_KINDS, "attn_out_post", "resid_mid", "mlp_out_post")

Option = tuple[Point, Tensor]  # what may be a site, with its rows


class _Trial:
    """One run's visitor. It keeps the rows that it `found`, and has the model go on from noise at some sites."""

    def __init__(self, points: Mapping[str, Point], edited: Container[str], run: Callable[[], object]) -> None:
        self.sites, self.edited = points, edited
        self.found: dict[str, Tensor] = {}
        self.given: dict[str, Tensor] = {}
        self._generator, visits = torch.Generator().manual_seed(0), Visits()
        with ExitStack() as hooks:
            for name, point in points.items():
                hooks.callback(visits.attach(name, point))
            visits.begin(self, TRIAL_ROWS, TRIAL_ROWS)
            run()
        # A hook on a module that runs twice couldn't tell its calls apart.
        self.found = {name: self.found[name] for name, count in Counter(visits.reached).items() if count == 1}

    def visit(self, site: str, rows: Tensor) -> None:
        self.found[site] = rows.clone()
        if site in self.edited:
            rows.copy_(torch.randn(rows.shape, generator=self._generator, device="cpu"))
        self.given[site] = rows.clone()


def check_sites(decoder: Decoder, dtype: torch.dtype, run: Callable[[], object]) -> "SiteCheck":
    """Some blocks pass on a residual that they have already added, so both readings are tried."""
    return max((SiteCheck(decoder, dtype, run, each) for each in (True, False)), key=lambda check: len(check.points))


class SiteCheck:
    """A block's parts are known by their classes. The sums that the stream must be made of are the other witness."""

    def __init__(self, decoder: Decoder, dtype: torch.dtype, run: Callable[[], object], has_residual: bool) -> None:
        self.points: dict[str, Point] = {}  # in the order in which the model reaches them
        self.final_norm: nn.Module | None = None
        self._decoder, self._tolerance = decoder, _TOLERANCES[dtype]
        self.widths: dict[str, int] = {}
        count = len(decoder.blocks)
        first = decoder.blocks[0].module
        ends = [Point(block.module, "block output", has_residual=has_residual) for block in decoder.blocks]
        start = Point(first, "stream input", argument_named(first, "hidden_states", 0), has_residual=False)
        self._layers = {layer_site(layer): point for layer, point in enumerate([start, *ends])}
        candidates = self._layers | {layer_site(count + 1): Point(decoder.processor, "input", (1, "hidden_states"))}
        for index, block in enumerate(decoder.blocks):
            candidates |= {f"middle {index} {place}": each for place, each in enumerate(block.middles)}
            candidates |= {f"norm {index} {place}": Point(each, "output") for place, each in enumerate(block.norms)}
            candidates |= {f"{kind}.{index}": each for kind, each in block.points.items()}
        # Attention has no real context here, so what it gives could be zero, or alike on every rank.
        self._trial = _Trial(candidates, {*self._layers, *(f"z.{index}" for index in range(count))}, run)
        self._options = {name: option for name in self._trial.found if (option := self._across_ranks(name))}
        for index, block in enumerate(decoder.blocks):
            self._note_block(index, block)
        self._note_end(count)
        self._drop_what_ignores_edits(run)

    def table(self, names: Container[str]) -> SiteTable:
        """Of those of the sites inside blocks that are among `names`."""
        table = SiteTable()
        for name, point in self.points.items():
            if name in names and (parts := split_site(name)):
                kind, index = parts
                block = self._decoder.blocks[index]
                num_heads = self.widths[name] // block.head_size(kind) if kind in HEADED_KINDS else None
                table.add(name, self.widths[name], num_heads)
                if kind in _SUMMED_KINDS and self.points.get(f"{kind}_post.{index}") != point:
                    table.altered.append(name)
                if kind == "k" and f"q.{index}" in table.widths and _is_plain(block):
                    own = block.attention
                    softcap = own.logit_cap or None
                    table.attention[index] = AttentionLayout(name, own.scaling, window=window_of(own), softcap=softcap)
        return table

    def _across_ranks(self, name: str) -> Option | None:
        """Learns how the ranks share it from how their rows differ."""
        point, rows = self._trial.sites[name], self._trial.found[name]
        shares, kind = shares_of(rows).unbind(1), name.partition(".")[0]
        if not all(each.isfinite().all() for each in shares):
            return None
        if (num_pieces := len(shares) // sum(map(shares[0].equal, shares))) > 1:
            if kind not in (*_SUMMED_KINDS, *HEADED_KINDS):
                return None
            point = replace(point, is_summed=True) if kind in _SUMMED_KINDS else replace(point, num_pieces=num_pieces)
            rows = whole(rows, point)
        if kind in _SPLIT_KINDS:
            point = replace(point, num_padding=num_padding(self._decoder.config, kind, rows.shape[1]))
        return point, rows[:, : rows.shape[1] - point.num_padding]

    def _note_block(self, index: int, block: Block) -> None:
        entry = layer_site(index)
        if entry not in self._options:
            return
        before, after = self._trial.given[entry], self._options.get(layer_site(index + 1))
        sites = {kind: option for kind in block.points if (option := self._options.get(f"{kind}.{index}"))}
        outputs = {kind: sites.pop(kind) for kind in _SUMMED_KINDS if kind in sites}
        added = {kind: self._additions(index, block, option) for kind, option in outputs.items()}

        def error_of(terms: tuple[Option, ...]) -> float:
            return _error(after[1], before, *(rows for _, rows in terms)) if after and terms else torch.inf

        terms = min(product(*added.values()), key=error_of)
        if error_of(terms) <= self._tolerance:
            sites |= outputs | {f"{kind}_post": term for kind, term in zip(added, terms, strict=True)}
        posts = [sites["attn_out_post"]] if "attn_out_post" in sites else added.get("attn_out", [])
        middles = [option for name, option in self._options.items() if name.startswith(f"middle {index} ")]
        if "mlp_out_post" not in sites:  # so nothing else shows that the block goes on from there
            middles = [
                each for each in middles if "mlp_in" in sites and self._feeds(each[1], sites["mlp_in"][1], block)
            ]
        for middle, post in product(sorted(middles, key=lambda each: block.middles.index(each[0])), posts):
            if "resid_mid" not in sites and _error(middle[1], before, post[1]) <= self._tolerance:
                sites |= {"resid_mid": middle, "attn_out": outputs["attn_out"], "attn_out_post": post}
        is_added_to = any(kind in sites for kind in _ADDED_KINDS)
        if is_added_to or ("attn_in" in sites and self._norm_that_gives(sites["attn_in"][1], before, block.norms)):
            self._add(entry, self._options[entry])
        for name in sorted((f"{kind}.{index}" for kind in sites), key=lambda each: usual_place(each) or ()):
            self._add(name, sites[name.partition(".")[0]])

    def _feeds(self, stream: Tensor, branch_input: Tensor, block: Block) -> bool:
        is_normed = self._norm_that_gives(branch_input, stream, block.norms) is not None
        return is_normed or _error(branch_input, stream) <= self._tolerance

    def _additions(self, index: int, block: Block, output: Option) -> list[Option]:
        """What a block may add for a branch: its output, scaled or not, or a norm of it."""
        point, rows = output
        norms = [option for name, option in self._options.items() if name.startswith(f"norm {index} ")]
        normed = [each for each in norms if self._norm_that_gives(each[1], rows, [each[0].module])]
        return [*((replace(point, scale=scale), rows * scale) for scale in block.scales), *normed]

    def _note_end(self, count: int) -> None:
        last, final = layer_site(count), layer_site(count + 1)
        if last in self._options and final in self._options:
            given, norms = self._trial.given[last], self._decoder.norms
            self.final_norm = self._norm_that_gives(self._options[final][1], given, norms)
        for name in (last, final) if self.final_norm else ():
            self._add(name, self._options[name])

    def _drop_what_ignores_edits(self, run: Callable[[], object]) -> None:
        """With noise at every site, the stream must still be the sum of what the model was given."""
        trial = _Trial(self._layers | self.points, self._layers | self.points, run)

        def adds_up(total: str, *terms: str) -> bool:
            is_seen = trial.found.keys() >= {total, *terms}
            return is_seen and _error(trial.found[total], *map(trial.given.__getitem__, terms)) <= self._tolerance

        for index in range(len(self._decoder.blocks)):
            attention, middle, mlp = (f"{kind}.{index}" for kind in ("attn_out_post", "resid_mid", "mlp_out_post"))
            entry, leaving = layer_site(index), layer_site(index + 1)
            sums: list[tuple[str, ...]]
            if middle in self.points:
                sums = [(middle, entry, attention), *[(leaving, middle, mlp)] * (mlp in self.points)]
            else:
                sums = [(leaving, entry, *posts)] if (posts := self.points.keys() & {attention, mlp}) else []
            if not all(adds_up(*each) for each in sums):
                for kind in _ADDED_KINDS:
                    self.points.pop(f"{kind}.{index}", None)

    def _norm_that_gives(self, normed: Tensor, rows: Tensor, norms: list[nn.Module]) -> nn.Module | None:
        for norm in norms:
            with suppress(Exception):  # it may be a norm of heads, or need more inputs
                if _error(normed, apply_norm(norm, rows)) <= self._tolerance:
                    return norm
        return None

    def _add(self, name: str, option: Option) -> None:
        self.points[name], self.widths[name] = option[0], option[1].shape[1]


def _error(total: Tensor, *terms: Tensor) -> float:
    if any(each.shape != total.shape for each in terms):
        return torch.inf
    total = total.float()
    return ((total - sum(each.float() for each in terms)).norm() / total.norm()).nan_to_num(torch.inf).item()


def _is_plain(block: Block) -> bool:
    """Whether its queries and keys alone give its attention weights."""
    return not (block.attention.use_irope or any("sinks" in name for name, _ in block.module.named_parameters()))
