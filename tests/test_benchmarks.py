import numpy as np
import pytest

from benchmarks.reporting import Table, cost, ratio, spread, write_into
from benchmarks.timing import in_turns


def test_each_round_starts_with_the_next_way_and_the_first_only_warms_up():
    calls = []
    results = in_turns({name: lambda name=name: calls.append(name) or len(calls) for name in "abc"}, 2)
    assert "".join(calls) == "abc" + "bca" + "cab"
    assert {name: own.tolist() for name, own in results.items()} == {"a": [6, 8], "b": [4, 9], "c": [5, 7]}


def test_a_cost_is_told_through_drift_and_noise_is_only_a_bound():
    rng = np.random.default_rng(0)
    drift = np.linspace(1, 2, 400)
    plain, same, slower = (drift * rng.normal(mean, 0.05, 400) for mean in (1, 0.99, 1.1))
    figure, error = map(float, cost(slower, plain).split("% ± "))
    assert figure == pytest.approx(10, abs=3 * error) and 0.3 < error < 0.7
    assert cost(same, plain).startswith("under 0.")


def test_cells_show_their_ranges():
    assert spread(np.array([1.0, 4.0, 2.0]), " s") == "2.00 s (1.00-4.00)"
    assert spread(np.array([1.0, np.inf])) == "aborts"
    assert ratio(np.array([6.0]), np.array([2.0, 60.0])) == "3.00x"


def test_tables_replace_those_under_their_markers_and_all_must_match(tmp_path):
    page, table = tmp_path / "page.md", Table("a", ["x"], [[r"\1"]])
    page.write_text(old := "One.\n\n<!-- table: a -->\n\n| old |\n| --- |\n\nTwo.\n")
    for wrong in [], [table, table._replace(name="b")]:
        with pytest.raises(ValueError, match="no marker, or were not measured"):
            write_into([page], wrong)
    assert page.read_text() == old
    write_into([page], [table])
    assert page.read_text() == "One.\n\n<!-- table: a -->\n\n| x |\n| --- |\n| \\1 |\n\nTwo.\n"
