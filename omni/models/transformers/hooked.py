"""One of transformers' causal language models, cut into what a runner calls: embeddings, blocks and LM head."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from omni.kernels.callbacks import in_python
from omni.kernels.differentiable import Context
from omni.kernels.interface import PagedBatch, SequenceSpan
from omni.kernels.upload import upload
from omni.models.config import UnsupportedError
from omni.models.interface import MediaBatch, Visitor, coordinates_of
from omni.models.live_weights import LiveProduct, LiveWeights
from omni.models.transformers.points import Point, input_of, with_input
from omni.models.transformers.routing import RoutingPoint
from omni.program.sites import Reruns, SiteTable, layer_site
from omni.runtime.scopes import replacing

SiteHook = Callable[[str, Tensor], Tensor]  # gets a site's `[rows, width]`, and gives the rows to go on from

# The argument that takes a model's cache, in transformers and in the code that checkpoints bring.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class _BodyReturned(Exception):
    """Carries the body's output past the LM head."""


class LongRope:
    """Long RoPE has two sets of frequencies. transformers picks one for a whole batch, and we for each request.

    A prompt longer than `short_context` gets the long set, as from transformers. Others may not outgrow it.
    """

    def __init__(self, body: nn.Module, short_context: int | None) -> None:
        self.varies, self._short_context = short_context is not None, short_context
        self._is_long: list[bool] = []  # for each row of the next run
        for module in body.modules():
            if hasattr(module, "rope_type") and not list(module.children()):
                # In Python, since dynamic RoPE too looks at the positions' values.
                replace_forward(module, partial(in_python, self._rotate))

    def expect(self, spans: Sequence[SequenceSpan]) -> None:
        if self._short_context is not None:
            self._is_long = [span.prompt_length > self._short_context for span in spans for _ in range(span.num_rows)]

    def _rotate(
        self, forward: Callable[..., Any], rows: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._short_context is None or not any(self._is_long):
            return forward(rows, position_ids, *args, **kwargs)
        # The module chooses by the largest position that it is given.
        short = forward(rows, position_ids.clamp(max=self._short_context - 1), *args, **kwargs)
        long = forward(rows, nn.functional.pad(position_ids, (0, 1), value=self._short_context), *args, **kwargs)
        is_long = upload(self._is_long, rows.device)[:, None]
        return tree_map(lambda shorter, longer: torch.where(is_long, longer[:, :-1], shorter), short, long)


class HookedModel:
    """Everything goes through the model's own `forward`, so whatever it does around its blocks is done here too."""

    def __init__(
        self,
        model: PreTrainedModel,
        blocks: list[nn.Module],
        body: PreTrainedModel,
        live: LiveWeights,
        rope: LongRope,
        head: LiveProduct | None = None,
    ) -> None:
        """`head` is what gives its logits, if one product does."""
        self._head = head
        self.model, self.blocks, self.body = model, blocks, body
        self.live = live
        self.long_rope = rope
        self._arguments = inspect.signature(model.forward).parameters
        self.cache_name = cache_name(model)
        self.is_in_blocks = False
        # Of its sites, in the order in which those on one module are visited.
        self.points: dict[str, Point | RoutingPoint] = {}
        self._stream = torch.empty(0)  # the rows that entered the running block
        self._hook: SiteHook = lambda _, rows: rows
        self._num_entered = 0
        self._is_skipping = False
        self._num_outputs: dict[nn.Module, int] = {}  # of each block that gives a tuple
        self._inputs: Tensor | None = None
        self._final: Tensor | None = None

        embeddings = model.get_input_embeddings()
        self.embed: Callable[[Tensor], Tensor] = embeddings.forward
        replace_forward(embeddings, self._embed_once)
        replace_forward(self.body, self._run_body)
        self.num_layers = 0  # so the first run hooks no layer L
        self._last_block = blocks[-1]
        for block in blocks:
            replace_forward(block, partial(self._run_block, block))
        ids, positions = torch.zeros(2, dtype=torch.long, device=model.device), torch.arange(2, device=model.device)
        widths: list[int] = []

        def note_width(_site: str, rows: Tensor) -> Tensor:
            widths.append(rows.shape[1])
            return rows

        with _calls_after(blocks, body) as self._after_blocks:
            _, self._output = self.run(ids, self.embed(ids), positions, note_width, use_cache=False)
        *entering, self.final_size = widths
        self.num_layers, self.hidden_size = len(entering), entering[0]
        if set(entering) != {self.hidden_size} or self.final_size > self.hidden_size:
            raise UnsupportedError(f"its layers have the widths {widths}, and only a narrower last one can be served")

    def run(
        self,
        token_ids: Tensor,
        inputs: Tensor,
        positions: Tensor,
        hook: SiteHook = lambda _, rows: rows,
        sites: Collection[str] = (),
        **options: Any,
    ) -> tuple[Tensor, Any]:
        """For one run of rows: the final ones, and the body's whole output. `inputs` stand for the ids' embeddings.

        `positions` may be multimodal RoPE's, with an axis before the rows'.
        """
        self._hook, self._inputs, self._num_entered = hook, inputs, 0
        if "position_ids" in self._arguments:
            options["position_ids"] = positions[None].long() if positions.ndim == 1 else positions[:, None]
        try:
            with contextlib.ExitStack() as hooks:
                for site in filter(sites.__contains__, self.points) if sites else ():
                    hooks.enter_context(self.points[site].hook(partial(hook, site), len(inputs), lambda: self._stream))
                # After the sites' hooks, so that layer L has any edit of that block's output.
                hooks.enter_context(self._last_block.register_forward_hook(self._leave_block))
                self.model(input_ids=token_ids[None].long(), **options)
        except _BodyReturned as returned:
            (output,) = returned.args
            return hook(layer_site(self.num_layers + 1), output[0][0]), output
        finally:
            self._inputs, self.is_in_blocks, self._is_skipping = None, False, False
        raise UnsupportedError("its forward pass doesn't go through the module that holds its blocks")

    def skipping_to(self, first_layer: int, hook: SiteHook) -> SiteHook:
        """A hook for `run`, under which the blocks before this layer pass their input on, and nothing sees them."""
        edges = layer_site(0), layer_site(first_layer)

        def skip(site: str, rows: Tensor) -> Tensor:
            self._is_skipping = site != edges[1] if site in edges else self._is_skipping
            return rows if self._is_skipping else hook(site, rows)

        return skip

    def logits(self, final: Tensor) -> Tensor:
        """The model with its body skipped. Each row is a sequence of its own, so no mask is large."""
        if self._head is not None:
            return self._head(final).float()
        token_ids = torch.zeros(len(final), 1, dtype=torch.long, device=final.device)
        with replacing(self, "_final", final[:, None]):
            return self.model(input_ids=token_ids, use_cache=False).logits[:, 0].float().contiguous()

    def greedy_logits(self, final: Tensor) -> Tensor:
        return self.logits(final) if self._head is None else self._head.product.greedy(final).float()

    def final_norm(self, rows: Tensor) -> Tensor:
        for module in self._after_blocks:
            rows = module(rows[None])[0]
        return rows

    def _embed_once(self, forward: Callable[..., Tensor], token_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inputs, self._inputs = self._inputs, None
        return forward(token_ids, *args, **kwargs) if inputs is None else inputs.view(*token_ids.shape, -1)

    def _run_body(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._final is None:
            raise _BodyReturned(forward(*args, **kwargs))
        return type(self._output)(**{dataclasses.fields(self._output)[0].name: self._final})

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Layers are numbered by call, since a model may run a block more than once."""
        layer, self.is_in_blocks = self._num_entered, True
        self._num_entered += 1
        self._last_block = block if self.num_layers == 0 else self._last_block
        args, kwargs = with_input(args, kwargs, self._visit(layer, input_of(args, kwargs)))
        if self._is_skipping:
            stream, count = input_of(args, kwargs), self._num_outputs.get(block)
            return stream if count is None else (stream, *[None] * (count - 1))
        if not isinstance(output := forward(*args, **kwargs), Tensor):
            self._num_outputs[block] = len(output)
        return output

    def _leave_block(self, _block: nn.Module, _args: Any, output: Any) -> Any:
        if self._num_entered != self.num_layers:
            return output
        if isinstance(output, Tensor):
            return self._visit(self.num_layers, output)
        return self._visit(self.num_layers, output[0]), *output[1:]

    def _visit(self, layer: int, stream: Tensor) -> Tensor:
        if stream.ndim != 3 or len(stream) != 1:
            raise UnsupportedError(f"its layer {layer} has the shape {list(stream.shape)}, not one row a position")
        rows = stream[0]
        self._stream = self._hook(layer_site(layer), rows)
        return stream if self._stream is rows else self._stream[None]


class GenericDecoder:
    """What the "batched" and the "plain" decoder share."""

    graph_safe = False  # Python runs between its kernels

    def __init__(self, model: HookedModel, max_positions: int) -> None:
        self.num_layers = model.num_layers
        self.hidden_size, self.final_size = model.hidden_size, model.final_size
        self.max_positions = max_positions
        self.embed, self.final_norm = model.embed, model.final_norm
        self.logits, self.greedy_logits = model.logits, model.greedy_logits
        one_row = torch.zeros(1, self.final_size, dtype=model.model.dtype, device=model.model.device)
        self.vocab_size = self.logits(one_row).shape[1]
        self.sites = SiteTable()  # until they have been checked on this implementation
        self.reruns: Reruns | None = None  # likewise
        self._model = model

    def allocate_cache(self, num_blocks: int) -> None:
        """Only the batched one has pages."""

    def expect(self, batch: PagedBatch) -> None:
        """Only the batched one is replayed."""

    def rerun(
        self, inputs: Tensor, batch: PagedBatch, visitor: Visitor, first_layer: int, context: Context, **options: Any
    ) -> Tensor:
        assert batch.token_ids is not None
        self._model.long_rope.expect(batch.spans)
        hook, options = self._model.skipping_to(first_layer, site_hook(visitor, batch)), {"use_cache": False} | options
        return self._model.run(batch.token_ids, inputs, coordinates_of(batch), hook, visitor.sites, **options)[0]


def site_hook(visitor: Visitor, batch: PagedBatch, first_row: int = 0) -> SiteHook:
    additions = batch.additions if isinstance(batch, MediaBatch) else {}

    def call(site: str, rows: Tensor) -> Tensor:
        if site in visitor.edited:
            rows = rows.clone()  # a model may still use the tensor elsewhere, as some do their embeddings
        rows = visitor.visit(site, rows, first_row)
        if site in additions:
            added = rows.new_zeros(len(batch.positions), rows.shape[1])
            for index, values in additions[site]:
                added[index] = values
            rows = rows + added[first_row : first_row + len(rows)]
        return rows

    return call


def cache_name(model: nn.Module) -> str | None:
    return next((name for name in _CACHE_NAMES if name in inspect.signature(model.forward).parameters), None)


def replace_forward(module: nn.Module, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the module's own `forward`, and then its arguments."""
    module.forward = wraps(module.forward)(partial(replacement, module.forward))


@contextlib.contextmanager
def _calls_after(blocks: Sequence[nn.Module], body: nn.Module) -> Iterator[list[nn.Module]]:
    """The body's own modules that run after its last block: the final norm, which goes by many names."""
    called: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for child in body.children():
            hooks.enter_context(child.register_forward_hook(lambda module, *_: called.append(module)))
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(lambda *_: called.clear()))
        yield called
