import re
from pathlib import Path

import scheduling


def test_scheduling_names_no_feature_and_has_no_untyped_field():
    """But for the public `Capture`."""
    paths = [path for path in Path(scheduling.__file__).parent.rglob("*.py") if path.name != "capture.py"]
    pattern = re.compile(r"(?i:steer|clamp|adapter|\blora|monitor|\blens|autoencoder|features)|\bAny\b(?! [a-z])")
    assert len(paths) > 15
    assert [(path.name, found) for path in paths for found in pattern.findall(path.read_text())] == []
