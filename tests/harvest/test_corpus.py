import gzip
import sys

import pytest

from omni.harvest.corpus import Corpus, Row
from omni.harvest.errors import HarvestError

TEXTS = ["007", "NA", "2024-01-02", 'Café, "au lait"', " indented\u2028line"]
CSV = 'id,text\n1,007\n2,NA\n3,2024-01-02\n4,"Café, ""au lait"""\n5, indented\u2028line\n'
JSON_LINES = "".join('{"text": "' + text.replace('"', '\\"') + '"}\n' for text in TEXTS)
CLEAN = {"a.txt": "\n".join(TEXTS) + "\n", "a.csv": CSV, "a.jsonl": JSON_LINES}
HABITS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n\n"),
    "no last newline": lambda text: text[:-1],
    "another case": lambda text: text.replace("text", "Text"),
}


@pytest.fixture
def read(tmp_path):
    def rows(name, contents, column=None):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return prompts(tmp_path / name, column)

    return rows


def prompts(path, column=None):
    return [row.prompt if isinstance(row, Row) else row for row in Corpus(path, column).rows()]


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them_give_the_same_text(read, name, habit):
    assert read(name, HABITS[habit](CLEAN[name])) == TEXTS


@pytest.mark.parametrize("name", CLEAN)
def test_compressed_files_are_read(read, name):
    assert read(f"{name}.gz", gzip.compress(CLEAN[name].encode())) == TEXTS


def test_spreadsheet_exports_are_read(read):
    assert read("a.csv", 'id; Text \r\n1;one, two\r\n;\r\n2;"three\r\nfour";\r\n') == ["one, two", "three\nfour"]
    assert read("a.csv", 'id, text\n1, one\n2, "two, three"\n') == ["one", "two, three"]
    assert read("a.tsv", "body\tid\none, two\t1\n", "BODY") == ["one, two"]


def test_parquet_and_saved_folders_give_chats_without_keys_from_other_messages(tmp_path):
    import datasets

    chats = [[{"role": "user", "content": "Hi", "name": "a"}], [{"role": "user", "content": "Ho"}]]
    table = datasets.Dataset.from_dict({"id": [1, 2], "Messages": chats})
    table.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=table, test=table).save_to_disk(tmp_path / "two")
    assert prompts(tmp_path / "a.parquet") == prompts(tmp_path / "one") == prompts(tmp_path / "two/test") == chats
    with pytest.raises(HarvestError, match=r"splits .*name one"):
        Corpus(tmp_path / "two")


def test_a_loss_mask_is_found_in_any_case(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"input_ids": [[5, 6]], "Loss_Mask": [[0, 1]]})
    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "a.jsonl")
    table.save_to_disk(tmp_path / "a")
    for name in ("a.parquet", "a.jsonl", "a"):
        assert list(Corpus(tmp_path / name).rows()) == [Row(0, [5, 6], [False, True])]


def test_a_printed_list_is_text_only_if_its_column_is_named(read):
    lines = '{"input_ids": [1]}\n{"input_ids": "[2]"}'
    assert "holds text, not lists" in read("a.jsonl", lines)[1].reason
    assert read("a.jsonl", lines, "input_ids") == [[1], "[2]"]
    assert read("a.csv", "messages\nHi there", "messages") == ["Hi there"]


def test_sharegpt_turns_become_messages(read):
    line = '{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]}'
    assert read("a.jsonl", line) == [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]]


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("a.jsonl", '"a"\n\n{"text": "cut\n"b"', "line 3"),
        ("a.jsonl", '"a"\n{"other": "x"}\n"b"', "no column 'text'"),
        ("a.jsonl", '"a"\n{"text": null}\n"b"', "empty"),
        ("a.jsonl", '"a"\n{"text": 1.5}\n"b"', "1.5: it must be text"),
        ("a.jsonl", '"a"\n{"text": [1, 2], "loss_mask": [1]}\n"b"', "each of the row's 2 tokens"),
        ("a.csv", "text\na\none, two\nb", "line 3 has 2 cells"),
        ("a.csv", 'text\na\n""\nb', "empty"),
    ],
)
def test_a_bad_row_fails_in_its_place(read, name, contents, reason):
    first, failure, last = read(name, contents)
    assert (first, failure.row, last) == ("a", 1, "b")
    assert reason in failure.reason


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.csv", "Text,TEXT\na,b", "could each be the prompts"),
        ("a.csv", 'id,Input_IDs\n1,"[1, 2]"', "holds text, not lists.*--column Input_IDs"),
        ("a.tsv", "messages\n[]", "holds text, not lists"),
        ("a.jsonl", '{"input_ids": [1], "Loss_Mask": [1], "LOSS_MASK": [0]}', "could each be the loss masks"),
        ("a.csv", "text,text\na,b", "could each be the prompts"),
        ("a.csv", "My reviews\ntext\na", "the first line must name the columns"),
        ("a.csv", 'text\n"never closed\nb', "line 3"),
        ("a.jsonl", '{"prompt": "a", "messages": []}', "could each be the prompts"),
        ("a.jsonl", '{"body": "a"}', r"among \['body'\].*--column"),
        ("a.json", '[\n{"text": "a"}\n]', "one object a line"),
        ("a.json", '[{"text": "a"}, {"text": "b"}]', "one object a line"),
        ("a.txt", "Café".encode("cp1252") + b"\n", "not UTF-8"),
        ("a.txt", "\n\n", "no rows"),
        ("a.xlsx", "", "can't tell how to read"),
        ("a.parquet", "not a table", "can't read"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(read, name, contents, cause):
    with pytest.raises(HarvestError, match=cause):
        read(name, contents)


def test_a_missing_extra_names_the_install_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(HarvestError, match=r'pip install "\.\[harvest\]"'):
        read("a.parquet", "")
