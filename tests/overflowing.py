"""A tiny model whose states overflow once it reads the token `BAD`."""

from safetensors.torch import load_file, save_file

from tests.tiny_models import save_tiny_model

BAD = 200


def save_overflowing_model(folder):
    """Its LM head is not tied to its embeddings, or every request's logits would hold NaN."""
    model = save_tiny_model("llama", folder, tie_word_embeddings=False)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][BAD] = float("inf")
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model
