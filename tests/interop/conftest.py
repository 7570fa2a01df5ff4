import pytest


@pytest.fixture(scope="session")
def local_llama(tiny_llama):
    """TransformerLens's own bridge, with the model in this process."""
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(str(tiny_llama), device="cpu")
