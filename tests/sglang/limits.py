"""What a relay would report, for tests of the backend alone."""

from omni.backends.sglang.relay_messages import Limits
from omni.transport.info import Info

LIMITS = Limits(
    num_layers=2,
    hidden_size=8,
    vocab_size=100,
    context_length=100,
    kv_cache_tokens=100,
    max_prompt_tokens=100,
    max_step_tokens=32,
    stop_token_ids=[],
    dtype="float32",
    device="cpu",
)
INFO = Info(
    **dict.fromkeys(("model", "backend", "device"), "sglang"),
    **dict.fromkeys(("vocab_size", "max_model_len", "max_num_seqs", "kv_cache_tokens"), 100),
    **{name: getattr(LIMITS, name) for name in ("num_layers", "hidden_size", "dtype")},
)
