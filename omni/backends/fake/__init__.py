"""The whole server with no weights, no download and no torch, for other programs' tests."""

from omni.backends.fake.runner import HIDDEN_SIZE, NUM_LAYERS, FakeRunner
from omni.backends.fake.tokenizer import VOCAB_SIZE, CharacterTokenizer
from omni.backends.interface import Host
from omni.backends.step_loop import StepLoop
from omni.config import MB
from omni.transport.messages import Info
from scheduling.scheduler import Budgets, Scheduler

_BLOCK_SIZE = 16


def load(host: Host) -> StepLoop:
    config = host.config
    max_model_len = config.max_model_len or 4096
    budgets = Budgets(
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or 2048,
        num_blocks=-(-(config.kv_cache_tokens or max(1 << 18, max_model_len)) // _BLOCK_SIZE),
        block_size=_BLOCK_SIZE,
        state_cache_bytes=int((16 if config.state_cache_mb is None else config.state_cache_mb) * MB),
    )
    info = Info(
        model=config.served_model_name or config.model,
        backend=config.backend,
        num_layers=NUM_LAYERS,
        hidden_size=HIDDEN_SIZE,
        vocab_size=VOCAB_SIZE,
        max_model_len=max_model_len,
        max_num_seqs=budgets.max_num_seqs,
        kv_cache_tokens=budgets.num_blocks * _BLOCK_SIZE,
        dtype="float32",
        device="cpu",
    )
    runner = FakeRunner(budgets.num_blocks, _BLOCK_SIZE)
    return StepLoop(host, info, CharacterTokenizer(), Scheduler(budgets), runner, overlap=bool(config.overlap))
