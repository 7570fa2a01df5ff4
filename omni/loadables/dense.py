"""Where sentence-transformers keeps the weights that are not the model's own."""

import json
from pathlib import Path


def dense_files(folder: Path) -> dict[str, Path]:
    """The file of each Dense module, under what its tensors' names begin with here, such as "2_Dense."."""
    modules = json.loads(listing.read_bytes()) if (listing := folder / "modules.json").is_file() else []
    paths = [each["path"] for each in modules if each["type"].endswith(".Dense")]
    files = {f"{path}.": folder / path / "model.safetensors" for path in paths}
    if any(file.parent.parent != folder or ".." in file.parts[-2:] for file in files.values()):
        raise ValueError(f"{listing} names a module in another folder")
    return files
