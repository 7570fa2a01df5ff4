import numpy as np
import pytest

from scheduling import Batch, Capture, OutputProcessor, Span, StepResult


def packed(num_rows, layers=(2, 27)):
    """Each row holds its index and its layer."""
    return {layer: np.array([[row, layer] for row in range(num_rows)], np.float32) for layer in layers}


def processor_for(**prompt_lengths):
    processor = OutputProcessor()
    for name, length in prompt_lengths.items():
        processor.add(name, [1] * length, Capture([2]))
    return processor


def rows_by_request(outputs):
    return {output.request_id: output.hidden[2][:, 0].tolist() for output in outputs}


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 3}, {"a": [0, 1, 2]}),
        ({"a": 1, "b": 1}, {"a": [0], "b": [1]}),
        ({"a": 1, "b": 2}, {"a": [0], "b": [1, 2]}),
        ({"a": 2, "b": 0}, {"a": [0, 1]}),
        ({"a": 1, "b": 1, "c": 1}, {"a": [0], "b": [1], "c": [2]}),
    ],
)
@pytest.mark.parametrize("padding", [0, 1])
def test_each_span_gets_its_own_rows_and_padding_reaches_no_one(counts, expected, padding):
    processor = processor_for(**{name: max(count, 1) for name, count in counts.items()})
    batch = Batch.pack((name, 0, count, count > 0) for name, count in counts.items())
    token_ids = list(range(10, 10 + len(expected)))
    outputs = processor.process(batch, StepResult(token_ids, packed(batch.num_rows + padding)))
    assert rows_by_request(outputs) == expected
    assert [output.token_ids for output in outputs] == [[token_id] for token_id in token_ids]


def test_outputs_outlive_the_runners_buffer():
    hidden = packed(3)
    outputs = processor_for(a=3).process(Batch.pack([("a", 0, 3, True)]), StepResult([7], hidden))
    hidden[2][:] = -1
    assert rows_by_request(outputs) == {"a": [0, 1, 2]}


@pytest.mark.parametrize(
    ("spans", "result", "words"),
    [
        ([Span("a", 0, 2, 0, True), Span("b", 0, 2, 2, True)], StepResult([7], packed(4)), "2 spans sample"),
        ([Span("a", 0, 2, 0, True)], StepResult([7, 8], packed(2)), "has 2 tokens"),
        ([Span("a", 0, 2, 0, True)], StepResult([7], packed(2, layers=[27])), "layer 2 is missing"),
        ([Span("a", 0, 2, 0, True)], StepResult([7], packed(1)), "needs 2"),
        ([Span("a", 0, 1, 0, False), Span("a", 1, 1, 1, True)], StepResult([7], packed(2)), "two spans"),
        ([Span("a", 0, 2, 0, False), Span("b", 0, 2, 1, False)], StepResult([], packed(4)), "starts before row 2"),
        ([Span("a", 1, 1, 0, True)], StepResult([7], packed(1)), "skips position 0"),
        ([Span("a", 0, 1, 0, True)], StepResult([7], packed(1)), "only the last one samples"),
        ([Span("a", 0, 2, 0, False), Span("z", 0, 1, 2, False)], StepResult([], packed(3)), "'z' was never added"),
    ],
)
def test_a_result_that_does_not_fit_raises_and_changes_nothing(spans, result, words):
    processor = processor_for(a=2, b=2)
    with pytest.raises(ValueError, match=words):
        processor.process(Batch(spans), result)
    outputs = processor.process(Batch.pack([("a", 0, 2, True), ("b", 0, 2, True)]), StepResult([7, 8], packed(4)))
    assert rows_by_request(outputs) == {"a": [0, 1], "b": [2, 3]}


def test_each_request_gets_its_own_layers_under_its_own_keys():
    processor = OutputProcessor()
    for name, capture in {"a": Capture([27, 2]), "b": Capture([2]), "c": None}.items():
        processor.add(name, [1], capture)
    outputs = processor.process(Batch.pack((name, 0, 1, True) for name in "abc"), StepResult([7, 8, 9], packed(3)))
    hidden = [[(layer, rows.tolist()) for layer, rows in output.hidden.items()] for output in outputs]
    assert hidden == [[(27, [[0, 27]]), (2, [[0, 2]])], [(2, [[1, 2]])], []]


def test_a_chunked_prompt_gives_every_row_and_one_token():
    processor = processor_for(a=80)
    outputs = []
    for first, count in [(0, 32), (32, 32), (64, 16)]:
        samples = first + count == 80
        outputs += processor.process(Batch.pack([("a", first, count, samples)]), StepResult([7] * samples, packed(32)))
    assert [position for output in outputs for position in output.positions] == list(range(80))
    assert [list(output.token_ids) for output in outputs] == [[], [], [7]]


def test_recomputed_rows_are_not_sent_again():
    processor = processor_for(a=3)
    processor.process(Batch.pack([("a", 0, 3, True)]), StepResult([7], packed(3)))
    (output,) = processor.process(Batch.pack([("a", 0, 4, True)]), StepResult([8], packed(4)))
    assert (list(output.positions), output.hidden[2].tolist()) == ([3], [[3, 2]])
