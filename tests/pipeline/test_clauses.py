import pytest

from omni.pipeline.clauses import Clauses


@pytest.mark.parametrize(
    "pieces",
    [
        ["Hello there. ", "How are you? ", "Fine"],
        ["Well, it depends on the day, ", "I think."],
        ["Dr. J. Smith paid 3.50 for 1,000 of them. ", "Really"],
        ['He said "Stop!" ', "Then he left."],
        ["Steps:\n", "\n1. Open it.\n", "2. Close it."],
        ["你好。", "再见"],
        ["word " * 48, "word " * 2],
        ["x" * 240, "x"],
    ],
)
@pytest.mark.parametrize("step", [1, 7, 1000])
def test_text_breaks_at_the_same_places_however_it_comes(pieces, step):
    text, clauses = "".join(pieces), Clauses()
    found = [piece for start in range(0, len(text), step) for piece in clauses.push(text[start : start + step])]
    assert [*found, clauses.rest] == pieces
