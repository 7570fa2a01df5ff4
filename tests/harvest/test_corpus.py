import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile

import pytest

from omni.harvest.corpus import Corpus, Row
from omni.harvest.errors import HarvestError

TEXTS = ["007", "NA", "2024-01-02", 'Café, "au lait"', " indented\u2028line"]
CSV = 'id,text\n1,007\n2,NA\n3,2024-01-02\n4,"Café, ""au lait"""\n5, indented\u2028line\n'
JSON_LINES = "".join('{"text": "' + text.replace('"', '\\"') + '"}\n' for text in TEXTS)
CLEAN = {"a.txt": "\n".join(TEXTS) + "\n", "a.csv": CSV, "a.jsonl": JSON_LINES}
CLEAN["a.json"] = json.dumps([{"text": text} for text in TEXTS], indent=1) + "\n"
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


def zipped(contents, names=("a",)):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, contents)
    return file.getvalue()


COMPRESSORS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zip": zipped}
DAMAGES = {
    "cut short": lambda packed: packed[:-20],
    "overwritten": lambda packed: packed[:31] + b"\xff" * 8 + packed[39:],
    "never compressed": lambda packed: b"plain text\n",
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", CLEAN)
def test_compressed_files_are_read(read, name, suffix):
    assert read(f"{name}.{suffix}", COMPRESSORS[suffix](CLEAN[name].encode())) == TEXTS


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_corrupt_archive_is_refused_by_name(read, suffix, damage):
    packed = COMPRESSORS[suffix]("".join(f"row {row}\n" for row in range(500)).encode())
    with pytest.raises(HarvestError, match=rf"a\.txt\.{suffix}: it can't be unpacked"):
        read(f"a.txt.{suffix}", DAMAGES[damage](packed))


def test_a_zip_must_hold_one_file_beside_what_a_mac_adds(read):
    assert read("a.txt.zip", zipped("one", ["data/", "__MACOSX/._a.txt", "data/a.txt"])) == ["one"]
    for names in ([], ["a.txt", "b.txt"]):
        with pytest.raises(HarvestError, match=f"holds {len(names)} files"):
            read("a.txt.zip", zipped("one", names))


@pytest.mark.parametrize("text", ["text\nhello\n", "one line", "да\nмы\n"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_utf_16_without_a_byte_order_mark_is_refused(read, name, encoding, text):
    with pytest.raises(HarvestError, match=r"UTF-16.*save the file as UTF-8"):
        read(name, text.encode(encoding))


def test_a_stray_nul_within_a_line_stays_text(read):
    assert read("a.txt", "one\0two\n") == ["one\0two"]


@pytest.mark.parametrize(
    "contents",
    [
        "Prompts,\nid,text\n1,hello\n2,bye\n",
        "My reviews\n\nExported in May,,\n,,\nid,text,stars\n1,hello,5\n2,bye,4\n",
        "Reviews, May\nid;text\n1;hello\n2;bye\n",
        '"A title, on\ntwo lines"\ntext\nhello\nbye\n',
        '# by Ada, for Bob, "draft\n# columns: id, text\nid,text\n1,hello\n2,bye\n',
        "\ufeffsep=;\r\nid;text\r\n1;hello\r\n2;bye\r\n",
        "sep=^\nReviews\nid^text\n1^hello\n2^bye\n",
        "# id,text\n1,hello\n2,bye\n",
        "#,text,kind\n1,hello,text\n2,bye,text\n",
        ",text\ntext,hello\nprompt,bye\n",
    ],
)
def test_the_header_is_found_below_titles_and_comments(read, contents):
    assert read("a.csv", contents) == ["hello", "bye"]


def test_below_the_header_every_line_is_data_and_keeps_its_number(read):
    assert read("a.csv", "sep=;\ntext\n# one, two\ntext\n") == ["# one, two", "text"]
    assert "line 5 has 3 cells" in read("a.csv", "Title\n\nid,text\n1,a\n2,b,c\n")[1].reason


@pytest.mark.parametrize(
    ("contents", "column"),
    [
        ("Prompts,\nid,text\n1,hello\n2,bye\n", "prompts"),
        ("Prompt,\nid,text\n1,hello\n2,bye\n", None),
        ("Body\nFrom May\nid;body\n1;hello\n", "body"),
    ],
)
def test_a_title_that_reads_as_the_header_is_refused(read, contents, column):
    with pytest.raises(HarvestError, match=r"line 1 .* could each be the header: delete the title"):
        read("a.csv", contents, column)


def test_a_json_array_holds_the_rows_that_lines_do(read):
    rows = ["one", {"text": [1, 2]}, 7, {"text": [{"role": "user", "content": "Hi"}]}]
    first, ids, failure, chat = read("a.json", json.dumps(rows))
    assert (first, ids, chat) == ("one", [1, 2], rows[3]["text"])
    assert failure.reason == "item 3: a row is an object or a string, not 7"


def test_numbers_that_only_python_writes_may_stand_in_other_columns(read):
    rows = [{"text": "a", "score": float("nan")}, {"text": "NaN", "range": [float("-inf"), float("inf")]}]
    assert read("a.jsonl", "\n".join(map(json.dumps, rows))) == read("a.json", json.dumps(rows)) == ["a", "NaN"]


def test_deep_nesting_fails_its_row_or_names_the_file(read):
    def line(depth):
        return '{"text": [{"role": "user", "content": ' + "[" * depth + "]" * depth + "}]}"

    assert "line 2: it is nested too deeply" in read("a.jsonl", f'"a"\n{line(50_000)}')[1].reason
    for name, contents in (("a.jsonl", line(50_000)), ("a.json", f"[{line(50_000)}]")):
        with pytest.raises(HarvestError, match=f"{name}: .*nested too deeply"):
            read(name, contents)


def test_a_role_is_known_in_any_case(read):
    turns = [{"from": "Human", "value": "Hi"}, {"role": "Assistant ", "content": "Ho"}, {"role": "Ada", "content": "!"}]
    (chat,) = read("a.jsonl", json.dumps({"messages": turns}))
    assert [message["role"] for message in chat] == ["user", "assistant", "Ada"]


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
        ("a.jsonl", '"a"\n{"text": NaN}\n"b"', "nan: it must be text"),
        ("a.jsonl", '"a"\n"half an emoji: \\ud83d"\n"b"', "surrogates not allowed"),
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
        ("a.csv", "id,body,kind\n1,a,text\n2,b,text", r"among \['id', 'body', 'kind'\]"),
        ("a.csv", "", "no rows"),
        ("a.csv", 'text\n"never closed\nb', "line 3"),
        ("a.jsonl", '{"prompt": "a", "messages": []}', "could each be the prompts"),
        ("a.jsonl", '{"body": "a"}', r"among \['body'\].*--column"),
        ("a.json", '{\n"text": "a"\n}', "one array, or have one object a line"),
        ("a.json", '[{"text": "a"},\n{"text": "b"', "bad JSON .*line 2"),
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
    with pytest.raises(HarvestError, match=r'in a clone of omni-serve, run pip install "\.\[harvest\]"'):
        read("a.parquet", "")
