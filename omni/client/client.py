"""The blocking client."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, overload

import numpy as np

from omni.client.base import BaseClient, Prompt, total_stats
from omni.client.chunks import Result
from omni.client.derived import (
    AttentionQuery,
    classifying_options,
    embedding_options,
    embeddings_from,
    positions_of,
    scores_from,
    with_pairs,
)
from omni.client.exchange import Awaited, Queued
from omni.client.live import Live, LiveStream
from omni.client.mapping import Item, MapWindow
from omni.client.stream import Stream
from omni.client.weights import NewWeights
from omni.errors import OmniError
from omni.loadables.features import Features
from omni.loadables.lora import Lora
from omni.program.program import Program
from omni.transport.info import Info
from omni.transport.messages import PauseMode, Stats
from scheduling.capture import FINAL, Capture, Layer


class Client(BaseClient):
    """Connects to a server, or to a list of replicas. It is safe to share between threads.

    `timeout` is how many seconds the server may stay silent, and doesn't limit how long a request takes. `reconnect_s`
    is how long the client tries to restore a broken connection. `keys` is a folder from `omni keygen`. `api_key` is
    the server's `--api-key`, and by default `$OMNI_API_KEY`.
    """

    def _await_connection(self) -> None:
        try:
            self.info()
        except BaseException:
            self.close()
            raise

    def stream(self, prompt: Prompt = None, **options: Any) -> Stream:
        """Start a request, and return an iterator over its chunks. Reading slowly pauses only this request."""
        return Stream(self._request(Queued, prompt, options))

    def open(self, prompt: Prompt = None, **options: Any) -> LiveStream:
        """Start a pipeline request whose input comes in pieces, such as audio from a microphone.

        The stream that it returns also has `send(chunk)` and `end()`. The pipeline's first stages get what is sent.
        """
        return LiveStream(self._request(Live, prompt, options, is_live=True))

    def generate(self, prompt: Prompt = None, **options: Any) -> Result:
        """Run one request to its end, and return its chunks joined into one `Result`."""
        pending = self._request(Awaited, prompt, options)
        try:
            return pending.result()
        finally:
            pending.abandon()

    @overload
    def map(
        self, prompts: Iterable[Item], return_exceptions: Literal[False] = False, **options: Any
    ) -> Iterator[Result]: ...

    @overload
    def map(self, prompts: Iterable[Item], return_exceptions: bool, **options: Any) -> Iterator[Result | OmniError]: ...

    def map(
        self, prompts: Iterable[Item], return_exceptions: bool = False, **options: Any
    ) -> Iterator[Result | OmniError]:
        """Run many prompts at once, in bounded memory, and yield their results in input order.

        An item is a prompt, or `{"prompt": ..., **options}`. A failed item raises its error when its turn comes. With
        `return_exceptions`, the error is yielded instead.
        """
        window = MapWindow(self._request, options, self.info(), len(self._replicas.connections))
        try:
            for item in [prompts] if isinstance(prompts, str) else prompts:
                window.push(item)
                while window.must_yield:
                    yield window.pop(return_exceptions)
            while window:
                yield window.pop(return_exceptions)
        finally:
            window.abandon()

    def watch(
        self, capture: Capture | None, *, lossless: bool, topic: str | None = None, program: Program | str | None = None
    ) -> Stream:
        """Stream the chunks of every request that starts from now on, or only of those with this `topic`.

        If you read slowly, a `lossless` watch makes the requests wait, and any other drops rows. The capture may
        name the new sites of a `program` that edits nothing. The server needs `--allow-watch`.
        """
        return Stream(self._open_watch(capture, lossless, topic, program), is_watch=True).__enter__()

    def tokenize(self, prompt: Prompt, **options: Any) -> list[int]:
        """The token ids that a request with this prompt and these options would be given."""
        return self._tokenize(prompt, options).result()

    def detokenize(self, ids: Sequence[int] | np.ndarray, skip_special_tokens: bool = False) -> str:
        """The text of these token ids, by the server's tokenizer."""
        return self._detokenize(ids, skip_special_tokens).result()

    def token_bytes(self, ids: Sequence[int] | np.ndarray) -> list[bytes]:
        """The bytes that each token adds to a text. A token may hold only part of a character."""
        return self._token_bytes(ids).result()

    def embed(self, prompts: Iterable[Item], layer: Layer = FINAL, **options: Any) -> np.ndarray:
        """Embed each prompt, and return a float32 array `[prompts, hidden_size]`.

        An embedding model gives its own embeddings. A decoder gives its mean state at `layer`, scaled to unit length.
        """
        info = self.info()
        return embeddings_from(info, list(self.map(prompts, **embedding_options(info, layer, options))))

    def classify(
        self, prompts: Iterable[Item | tuple[str, str]], activation: bool = True, **options: Any
    ) -> np.ndarray:
        """The scores of a classifier, a reward model or a cross-encoder, as float32 `[prompts, labels]`.

        An item may be a pair of texts. Without `activation`, the scores are the head's own logits.
        """
        info = self.info()
        return scores_from(info, list(self.map(with_pairs(prompts), **classifying_options(info, options))), activation)

    def attention(self, prompt: Prompt, blocks: Sequence[int] | int, **options: Any) -> dict[int, np.ndarray]:
        """The attention weights of each of these blocks, as float32 `[heads, T, T]`.

        T counts the prompt's tokens, and the reply's too if you give `max_tokens`.
        """
        query = AttentionQuery(self.info(), blocks)
        return query.weights(self.generate(prompt, **query.options(options)))

    def locate(self, prompt: Prompt, text: str, **options: Any) -> list[int]:
        """The positions of the tokens that cover the first occurrence of `text`."""
        return positions_of(text, prompt, self.token_bytes(self.tokenize(prompt, **options)))

    def load(self, name: str, thing: Features | Lora | Program) -> None:
        """Load an autoencoder, an adapter or a program on every replica, for all clients. It needs `--allow-load`.

        It replaces anything that already has this name.
        """
        self._load(name, thing)

    def unload(self, name: str) -> None:
        """Remove the autoencoder, adapter or program of that name from every replica. It needs `--allow-load`."""
        _await_all(self._tell_all("unload", name=name))

    def adapters(self) -> list[str]:
        """The names of the loaded LoRA adapters, which the option `lora` takes."""
        names: list[str] = self._call("listadapters").result()
        return names

    def weights(self, name: str) -> np.ndarray:
        """One of the model's weights as float32, by its name in transformers. The server needs `--allow-load`.

        It has the values that the server computes with, so it follows updates and any rounding at load.
        """
        return self._weights(name).result()

    def update_weights(self, arrays_or_folder: NewWeights) -> int:
        """Replace weights on every replica, for requests that start from now on, and return their new version.

        Give a dict of tensors by name, such as a `state_dict`, or a checkpoint's folder. The server needs
        `--allow-load`. If one replica refuses, the call raises, and this client uses only those that took the update.
        """
        return self._update_weights(arrays_or_folder)

    def pause(self, mode: PauseMode = "keep") -> None:
        """Stop every replica's work until `resume`, for all clients. It needs `--allow-load`.

        "keep" freezes the running requests, and queues new ones. "wait" returns once the running ones have ended, and
        "abort" ends them now. Those two refuse new ones.
        """
        _await_all(self._tell_all("pause", mode=mode))

    def resume(self) -> None:
        """End a `pause`. The requests that it queued run on the weights that the server has now."""
        _await_all(self._tell_all("resume"))

    def reset_prefix_cache(self) -> None:
        """Let no later request use what is cached now. It needs `--allow-load`, and no update needs it."""
        _await_all(self._tell_all("resetprefixcache"))

    def info(self) -> Info:
        """The model's name, sizes and sites, the id of its present weights, and the server's limits."""
        return self._replicas.info

    def stats(self) -> Stats:
        """The server's queue, memory and totals, summed over replicas."""
        return total_stats([reply.result() for reply in self._ask_stats()])

    def close(self) -> None:
        """Disconnect, and abort this client's requests that are still running."""
        self._close_connections()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _await_all(replies: Iterable[Future[None]]) -> None:
    for reply in replies:
        reply.result()
