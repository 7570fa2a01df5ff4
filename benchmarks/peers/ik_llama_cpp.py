"""ik_llama.cpp as a library, with no server: repacked weights, flash attention, and a prefix computed once."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from omni.cli.bench import Job

_STEP_ROWS, _MAX_SEQUENCES, _CACHE_TOKENS = 512, 32, 10_240


class _Row(NamedTuple):
    sequence: int
    position: int
    token_id: int
    samples: bool


class _Driver:
    def __init__(self, gguf: Path, num_threads: int) -> None:
        sys.path.append(str(Path(__file__).parents[2] / "build" / "ik_llama.cpp"))
        from ik_llama_cpp import _ctypes_api as api

        api.llama_backend_init()
        loading, running = api.llama_model_default_params(), api.llama_context_default_params()
        loading.n_gpu_layers, loading.use_mmap, loading.repack_tensors = 0, False, True
        running.n_ctx, running.n_batch, running.n_seq_max = _CACHE_TOKENS, _STEP_ROWS, _MAX_SEQUENCES
        running.flash_attn, running.n_threads, running.n_threads_batch = True, num_threads, num_threads
        self._api, self._model = api, api.llama_model_load_from_file(os.fsencode(gguf), loading)
        self._context = api.llama_init_from_model(self._model, running)
        self._batch = api.llama_batch_init(_STEP_ROWS, 0, 1)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def close(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_free_model(self._model)

    def seconds_for(self, jobs: Sequence[Job]) -> float:
        """A row's attention scans the one cache of all sequences, so unrelated ones are fastest in small groups."""
        shared = os.path.commonprefix([job.prompt[:-1] for job in jobs]) if len(jobs) > 1 else []  # noqa: RUF071
        size = len(jobs) if len(shared) > 16 else 8 if any(job.max_tokens > 1 for job in jobs) else 1
        ordered, start = sorted(jobs, key=lambda job: job.max_tokens), time.perf_counter()
        for first in range(0, len(jobs), size):
            self._generate(ordered[first : first + size], list(shared))
        return time.perf_counter() - start

    def _generate(self, jobs: Sequence[Job], shared: list[int]) -> None:
        self._api.llama_kv_cache_clear(self._context)
        self._compute([_Row(0, position, token_id, False) for position, token_id in enumerate(shared)])
        for sequence in range(1, len(jobs)) if shared else ():
            self._api._lib.llama_kv_cache_seq_cp(ctypes.c_void_p(self._context), 0, sequence, -1, -1)
        rows = [
            _Row(sequence, position, job.prompt[position], position == len(job.prompt) - 1)
            for sequence, job in enumerate(jobs)
            for position in range(len(shared), len(job.prompt))
        ]
        while rows:
            following = self._compute(rows)
            rows = [
                row
                for row in following
                if row.position + 1 < len(jobs[row.sequence].prompt) + jobs[row.sequence].max_tokens
            ]

    def _compute(self, rows: Sequence[_Row]) -> list[_Row]:
        """Gives the row that follows each one that samples."""
        batch, following = self._batch, []
        for part in (rows[first : first + _STEP_ROWS] for first in range(0, len(rows), _STEP_ROWS)):
            batch.n_tokens = len(part)
            for index, row in enumerate(part):
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0], batch.pos[index], batch.token[index], batch.logits[index] = row
            if status := self._api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for index, row in enumerate(part):
                if row.samples:
                    logits = np.ctypeslib.as_array(
                        self._api.llama_get_logits_ith(self._context, index), [self._vocab_size]
                    )
                    following.append(row._replace(position=row.position + 1, token_id=int(logits.argmax())))
        return following


def main() -> None:
    """For each line of jobs on its input, it prints their seconds."""
    with contextlib.closing(_Driver(Path(sys.argv[1]), int(sys.argv[2]))) as driver:
        for line in sys.stdin:
            print(driver.seconds_for(msgspec.json.decode(line, type=list[Job])), flush=True)


if __name__ == "__main__":
    main()
