"""The object that a TransformerLens script calls its model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.bridge_core import BridgeCore
from transformer_lens.model_bridge.remote_bridge import RemoteBridge
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf, configure_tokenizer
from transformer_lens.model_bridge.sources._hf_format import determine_architecture_from_hf_config
from transformer_lens.utilities import get_attention_mask
from transformers import AutoConfig, AutoTokenizer

from omni.client.client import Client
from omni.errors import reraising
from omni.interop.transformer_lens.driver import ServerDriver
from omni.transport.info import Info

_STOP = "_stop_at_layer"  # the base class's `run_with_cache` hands `forward` every keyword but the real one


class ServerBridge(RemoteBridge):
    """A TransformerLens bridge whose model runs in a server. `boot` makes one."""

    _driver: ServerDriver

    # These need only the tokenizer, and the remote bridge lacks them or takes fewer arguments.
    to_tokens: Callable[..., torch.Tensor] = TransformerBridge.to_tokens
    to_string = TransformerBridge.to_string
    to_str_tokens = TransformerBridge.to_str_tokens
    to_single_token = TransformerBridge.to_single_token
    to_single_str_token = TransformerBridge.to_single_str_token
    get_token_position = TransformerBridge.get_token_position

    @property
    def client(self) -> Client:
        """The connection to the server, for all that TransformerLens has no call for."""
        return self._driver.client

    def forward(  # type: ignore[override]  # scripts call it as a local bridge's, whose arguments are in this order
        self,
        input: Any,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        stop_at_layer: int | None = None,
        **options: Any,
    ) -> Any:
        """As a local bridge's. `intervene={hook: spec}` declares edits."""
        options.pop("output_attentions", None)  # `run_with_cache` sets it so that patterns fire, as they do here anyway
        self._reject_start_at_layer(options.pop("start_at_layer", None))
        if backward := [name for name, point in self._hook_registry.items() if point.bwd_hooks]:
            raise NotImplementedError(f"{backward[0]!r} has a backward hook: use a Capture with gradient_of instead")
        if isinstance(input, str) or (isinstance(input, list) and input and isinstance(input[0], str)):
            side = padding_side or self.tokenizer.padding_side
            input = self.to_tokens(input, prepend_bos, side)
            if attention_mask is None and side == "left" and len(input) > 1:
                has_bos = self.cfg.default_prepend_bos if prepend_bos is None else prepend_bos
                attention_mask = get_attention_mask(self.tokenizer, input, has_bos, padding_side=side)
        tokens = torch.atleast_2d(torch.as_tensor(input))
        if (stop_at_layer := options.pop(_STOP, stop_at_layer)) is not None:
            return self._stream_at(stop_at_layer, tokens, attention_mask=attention_mask, **options)
        options = {"capture": self._hooked(), "return_logits": return_type is not None} | options
        return super().forward(
            tokens, return_type=return_type, loss_per_token=loss_per_token, attention_mask=attention_mask, **options
        )

    __call__ = forward

    def run_with_cache(
        self,
        input: Any,
        return_cache_object: bool = True,
        remove_batch_dim: bool = False,
        names_filter: Any = None,
        stop_at_layer: int | None = None,
        **options: Any,
    ) -> Any:
        """As a local bridge's, with the hooks that the server has."""
        if names_filter is not None:
            self._check_filter([names_filter] if isinstance(names_filter, str) else names_filter)
        options[_STOP] = stop_at_layer
        return super().run_with_cache(input, return_cache_object, remove_batch_dim, names_filter, **options)

    # The remote bridge's warns that a hook's change is discarded. Here such a hook is refused.
    run_with_hooks = BridgeCore.run_with_hooks

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"this bridge has no {name!r}: its model is in the server, where bridge.client can generate or read weights"
        )

    def _check_filter(self, names: Iterable[str] | Callable[[str], bool]) -> None:
        """The base class passes over a bad name among good ones, and over a function that matches nothing."""
        if callable(names):
            if any(map(names, self.hook_dict)):
                return
            names = sorted(filter(names, self._driver.non_fireable_hook_points))
            if not names:
                raise KeyError("names_filter matches no hook: bridge.hook_dict lists those that are served")
        for name in names:
            self._driver.hooks.find(name)

    def _hooked(self) -> list[str]:
        """The hooks that have functions, in the order in which a local model would call them."""
        return [name for name in self._driver.hooks.served if self._hook_registry[name].fwd_hooks]

    def _stream_at(self, layer: int, tokens: torch.Tensor, **options: Any) -> torch.Tensor:
        """What enters a block. The server stops there, and later hooks don't fire."""
        num_layers = self.cfg.n_layers
        if not -num_layers <= layer <= num_layers:
            raise ValueError(f"stop_at_layer is {layer}: it must be from {-num_layers} to {num_layers}")
        layer += num_layers * (layer < 0)
        last = f"blocks.{layer - 1}.hook_out" if layer else "blocks.0.hook_in"
        reached = [name for name in self._hooked() if self._driver.hooks.served[name].depth <= layer]
        captured = self._driver.forward(tokens, capture=[*reached, last], return_logits=False, **options).captured
        self._replay_captures({name: captured[name] for name in reached})
        return torch.from_numpy(captured[last])

    def _replay_captures(self, captured: Mapping[str, Any]) -> None:
        """Hook functions run after the server has finished. That is the same as during it, unless one edits."""
        for name, rows in captured.items():
            given = torch.from_numpy(rows.copy())
            returned = self._hook_registry[self._driver.hooks.find(name)](given)
            if not all(_is_same(each, torch.from_numpy(rows)) for each in (given, returned)):
                raise NotImplementedError(
                    f"a hook function changed {name!r}, and the server can't run Python: declare the edit, as in "
                    f'intervene={{{name!r}: {{"op": "add", "value": vector}}}}, or write it as a Program'
                )


def boot(address: str | Sequence[str], checkpoint: str | None = None, **client_options: Any) -> ServerBridge:
    """Give a TransformerLens bridge whose driver is the server at `address`.

    It reads the model's config and tokenizer, and no weights, from the folder or hub name that the server reports. Give
    `checkpoint` if this machine knows them by another. The other options are `Client`'s.
    """
    with ExitStack() as on_failure:
        client = on_failure.enter_context(Client(address, **client_options))
        adapter, tokenizer = _adapter_and_tokenizer(client.info(), checkpoint)
        bridge = ServerBridge(adapter, tokenizer, ServerDriver(client, adapter, tokenizer))
        on_failure.pop_all()
    return bridge


def _adapter_and_tokenizer(info: Info, checkpoint: str | None) -> tuple[Any, Any]:
    if info.encoder is not None:
        raise ValueError(
            f"{info.model} is an encoder-decoder, and the bridge has the hooks of only one stack of blocks"
        )
    name, revision = (checkpoint, None) if checkpoint else (info.model, info.revision)
    about = f"can't read the config and tokenizer of {name!r}, so give their folder or hub name as checkpoint"
    with reraising(OSError, ValueError, about):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    settings = build_bridge_config_from_hf(
        config, determine_architecture_from_hf_config(config), str(name), torch.float32
    )
    found, served = (settings.n_layers, settings.d_model), (info.num_layers, info.hidden_size)
    if found != served:
        raise ValueError(f"{name!r} has (blocks, width) {found}, and the server's model {served}: give its checkpoint")
    adapter = ArchitectureAdapterFactory.select_architecture_adapter(settings)
    return adapter, configure_tokenizer(tokenizer, adapter.cfg)


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.to(second), second, rtol=0, atol=0, equal_nan=True)
