"""A corpus's states for a `DataLoader`: which worker reads which prompts, and where each has got to."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np
import torch
from torch import distributed
from torch.utils.data import IterableDataset, get_worker_info

from omni.client.base import as_capture
from omni.client.chunks import Result
from omni.client.client import Client
from omni.client.mapping import Item, MapWindow
from omni.config import MB
from omni.data.shuffling import Computed, Cursor, ShuffleBuffer, StateBatch, Worker, same_weights
from omni.errors import OmniError, PromptTooLongError, RequestError
from omni.program.program import Program
from scheduling.capture import Capture, as_plain

STATE_VERSION = 1
_MAX_WORKERS = 256
_SAMPLED_PROMPTS = 64  # that stand for the corpus in a saved state


class _State(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    recipe: dict[str, Any]
    epoch: int = 0
    cursors: dict[int, Cursor] = {}  # of the workers that have given a batch
    num_workers: int = 0  # unknown until one has
    next_worker: int = 0
    weights_id: str | None = None


class StateDataset(IterableDataset[StateBatch]):
    """Shuffled batches of a corpus's rows, computed by a server as they are needed. An epoch has each row once.

    Give it to a `DataLoader` with `batch_size=None`. Its workers, and the ranks of `torch.distributed`, each take a
    share of `prompts`. That is a list, or anything else with a length and an index, such as a column of `datasets`.

    Each worker shuffles in a buffer of `buffer_mb`, and asks for as much again in advance. `skip_tokens` leaves out
    the first positions of each prompt. `keys` and `api_key` are those of `Client`, and the other options are those of
    each request.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        prompts: Sequence[Item],
        capture: Capture | Mapping[str, Any],
        *,
        batch_size: int = 1024,
        buffer_mb: float = 256,
        seed: int = 0,
        skip_tokens: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        keys: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        **options: Any,
    ) -> None:
        if isinstance(prompts, str | Mapping) or not (hasattr(prompts, "__len__") and hasattr(prompts, "__getitem__")):
            advice = "read it into a list, or give a column of a `datasets.Dataset` that isn't streamed"
            raise TypeError(f"prompts is a {type(prompts).__name__}, which workers can't share by index: {advice}")
        if rank is None and world_size is None:
            is_ranked = distributed.is_available() and distributed.is_initialized()
            rank, world_size = (distributed.get_rank(), distributed.get_world_size()) if is_ranked else (0, 1)
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise ValueError(f"rank is {rank} and world_size is {world_size}: give both, with 0 <= rank < world_size")
        if batch_size < 1 or not buffer_mb > 0 or skip_tokens < 0 or not 0 <= seed < 2**32:
            raise ValueError("batch_size and buffer_mb must be positive, skip_tokens not negative, and seed of 32 bits")
        if (own := as_capture(capture)) is None or (own.pool and skip_tokens):
            raise ValueError("capture must name layers, and a pooled one has no first positions for skip_tokens")
        self._prompts, self._options = prompts, {"max_tokens": 0, **options, "capture": own}
        self._connection: dict[str, Any] = {"address": address, "keys": keys, "api_key": api_key}
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._buffer = int(buffer_mb * MB), batch_size, skip_tokens
        sample = [prompts[at] for at in range(0, len(prompts), 1 + len(prompts) // _SAMPLED_PROMPTS)]
        asked = {name: each.digest if isinstance(each, Program) else each for name, each in self._options.items()}
        recipe = {"prompts": _digest([len(prompts), sample]), "options": _digest(asked), "seed": seed}
        recipe |= {"batch_size": batch_size, "buffer_mb": buffer_mb, "skip_tokens": skip_tokens}
        self._state = _State(STATE_VERSION, recipe | {"rank": rank, "world_size": world_size})
        # Workers are other processes, which may outlive a pass. So what they need of the state is in shared memory.
        self._pass = torch.zeros(3, dtype=torch.int64).share_memory_()  # its epoch, count of workers, and first worker
        self._cursors = torch.zeros(_MAX_WORKERS, len(Cursor._fields), dtype=torch.int64).share_memory_()
        self._has_begun, self._has_ended = torch.zeros(2, _MAX_WORKERS, dtype=torch.bool).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Call it before each pass. A new epoch starts from the beginning, in another order."""
        if epoch != self._state.epoch:
            self._go_to(_State(STATE_VERSION, self._state.recipe, epoch))

    def advance(self, batch: StateBatch) -> None:
        """Count a batch as used. Workers run ahead of the trainer, so only the trainer knows that.

        `state_dict` then gives the place after it, and a new pass over the same epoch begins there.
        """
        state, (worker, num_workers) = self._state, batch.worker
        state.weights_id = same_weights(state.weights_id, batch.weights_id)
        state.cursors[worker], self._cursors[worker] = batch.cursor, torch.tensor(batch.cursor)
        state.num_workers = self._pass[1] = num_workers
        state.next_worker = (worker + 1) % num_workers

    def state_dict(self) -> dict[str, Any]:
        """This rank's place after the batches given to `advance`, as plain values that JSON can hold."""
        if self._has_begun.any() and not self._state.cursors:
            raise RuntimeError(
                "no batch is counted as used, so a resume would repeat them: call advance(batch) on each"
            )
        plain: dict[str, Any] = msgspec.to_builtins(self._state, str_keys=True)
        return plain

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from that place. The data set must be made as it was then, and its loader have as many workers."""
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"the state has the version {state.get('version')!r}, and this reads {STATE_VERSION}")
        saved = msgspec.convert(state, _State, str_keys=True)
        if changed := [name for name, value in self._state.recipe.items() if saved.recipe.get(name) != value]:
            raise ValueError(f"the state was saved with other {', '.join(changed)}, so rows would be lost or repeated")
        self._go_to(saved)

    def __iter__(self) -> Iterator[StateBatch]:
        own = get_worker_info()
        number, num_workers = (0, 1) if own is None else (own.id, own.num_workers)
        epoch, num_saved, next_worker = self._pass.tolist()
        if num_workers > _MAX_WORKERS:
            raise ValueError(f"the loader has {num_workers} workers, and the limit is {_MAX_WORKERS}")
        if num_saved not in (0, num_workers):
            raise ValueError(f"this epoch began with {num_saved} workers, and can't go on with {num_workers}")
        if num_saved and self._has_ended[:num_workers].all():
            raise RuntimeError(f"epoch {epoch} is over: call set_epoch({epoch + 1}) before the next pass")
        worker = (number + next_worker) % num_workers  # a loader always begins with its first
        self._has_begun[worker] = True
        order = np.random.RandomState([self._seed, epoch]).permutation(len(self._prompts))
        share = order[self._rank :: self._world_size][worker::num_workers]
        start = Cursor(*self._cursors[worker].tolist())
        buffer = ShuffleBuffer(*self._buffer, (self._seed, epoch, self._rank, worker), Worker(worker, num_workers))
        items = (self._item(int(share[at]), epoch) for at in range(start.num_prompts, len(share)))
        with _ReadAhead(**self._connection) as client:
            if (info := client.info()).encoder is not None:
                raise RequestError(f"StateDataset can't label the rows of an encoder-decoder, such as {info.model}")
            results = client.results(enumerate(items, start.num_prompts), self._options, max_bytes=self._buffer[0])
            yield from buffer.batches((_checked(at, int(share[at]), result) for at, result in results), start)
        self._has_ended[worker] = True

    def _item(self, index: int, epoch: int) -> dict[str, Any] | None:
        """None for an empty prompt, which has no rows."""
        item = dict(given) if isinstance(given := self._prompts[index], Mapping) else {"prompt": given}
        if "prompt" in item and "prompt_embeds" not in item and (item["prompt"] is None or not len(item["prompt"])):
            return None
        # So that a sampled reply comes out the same after a resume.
        seed = int(_digest([self._seed, epoch, index])[:15], 16)
        return {"seed": seed, **item}

    def _go_to(self, state: _State) -> None:
        self._state = state
        self._pass[:] = torch.tensor([state.epoch, state.num_workers, state.next_worker])
        for shared in self._cursors, self._has_begun, self._has_ended:
            shared.zero_()
        for worker, cursor in state.cursors.items():
            self._cursors[worker] = torch.tensor(cursor)


class _ReadAhead(Client):
    def results(
        self, items: Iterable[tuple[int, Item]], options: Mapping[str, Any], max_bytes: int
    ) -> Iterator[tuple[int, Result | OmniError]]:
        """As `map`, but it asks for another before it yields one, so the server works on while the trainer does.

        Items and results are numbered, and an item that is None has no result.
        """
        window = MapWindow(self._request, options, self.info(), len(self._replicas.connections), max_bytes)
        numbers: deque[int] = deque()
        for number, item in items:
            if item is not None:
                window.push(item)
                numbers.append(number)
            while window and window.is_full:
                yield numbers.popleft(), window.pop(return_exceptions=True)
        while window:
            yield numbers.popleft(), window.pop(return_exceptions=True)


def _checked(number: int, index: int, result: Result | OmniError) -> Computed:
    if isinstance(result, OmniError):
        advice = ". truncate_prompt_tokens=-1 keeps as much as fits" if isinstance(result, PromptTooLongError) else ""
        result.args = (f"prompts[{index}]: {result}{advice}",)
        raise result
    if result.finish_reason not in ("stop", "length"):
        raise RequestError(f"prompts[{index}] lacks rows, since it ended with the reason {result.finish_reason!r}")
    return Computed(number, index, result)


def _digest(value: Any) -> str:
    def plain(each: Any) -> Any:
        """An array's values, and only the kind of something else, such as a picture."""
        return type(each).__name__ if (values := as_plain(each)) is each else values

    text = msgspec.json.encode(msgspec.to_builtins(value, enc_hook=plain, str_keys=True), order="sorted")
    return blake2b(text, digest_size=16).hexdigest()
