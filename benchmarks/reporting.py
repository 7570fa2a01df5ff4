"""How results are told: as Markdown tables, whose cells show their own uncertainty."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000


class Table(NamedTuple):
    name: str  # a page shows it under the line `<!-- table: NAME -->`
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        lines = self.header, ["---"] * len(self.header), *self.rows
        return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def spread(values: np.ndarray, unit: str = "") -> str:
    """The median, and the range."""
    if not np.isfinite(values).all():
        return "aborts"
    median = np.median(values)
    digits = 0 if median >= 100 else 1 if median >= 10 else 2
    bounds = f" ({values.min():,.{digits}f}-{values.max():,.{digits}f})" if len(values) > 1 else ""
    return f"{median:,.{digits}f}{unit}{bounds}"


def ratio(over: np.ndarray, under: np.ndarray) -> str:
    """Of each round's own pair. A way that ran once is compared in that round alone."""
    count = min(len(over), len(under))
    return spread(over[:count] / under[:count], "x")


def cost(times: np.ndarray, baseline: np.ndarray) -> str:
    """The median of the rounds' own costs, with its standard error. Within two errors of nothing, only a bound."""
    costs = times / baseline - 1
    median = np.median(costs)
    error = np.median(np.random.default_rng(0).choice(costs, (_RESAMPLES, len(costs))), axis=1).std()
    return f"{median:.1%} ± {100 * error:.1f}" if median > 2 * error else f"under {max(median, 0) + 2 * error:.1%}"


def outcomes(heading: str, results: Iterable[tuple[str, str]]) -> Table:
    """Of a census, from each name and its outcome."""
    names = defaultdict(list)
    for name, outcome in results:
        names[outcome].append(name)
    return Table(
        heading, ["outcome", "count", heading], [[key, len(own), ", ".join(own)] for key, own in names.items()]
    )


def write_into(pages: Sequence[Path], tables: Iterable[Table]) -> None:
    """Replaces the table under each marker. Nothing is written unless markers and tables match."""
    marked = re.compile(r"(<!-- table: ([\w-]+) -->\n\n)(?:\|.*\n)*")
    by_name, texts = {table.name: table for table in tables}, [page.read_text() for page in pages]
    if unmatched := by_name.keys() ^ {name for text in texts for _, name in marked.findall(text)}:
        raise ValueError(f"these tables have no marker, or were not measured: {', '.join(sorted(unmatched))}")
    for page, text in zip(pages, texts, strict=True):
        page.write_text(marked.sub(lambda found: found[1] + str(by_name[found[2]]), text))


def quiet_transformers() -> None:
    import warnings

    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
