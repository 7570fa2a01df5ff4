import json

import pytest
import typer
from typer.testing import CliRunner

from omni import OmniError
from omni.cli.replay import replay
from tests.tiny_models import EOS_TOKEN_ID

NUMBER = {
    "type": "tag",
    "begin": "n=",
    "content": {"type": "json_schema", "json_schema": {"type": "integer"}},
    "end": ";",
}


def case(completion, layout=NUMBER, coverage="from_token_zero", token_ids=None):
    return {
        "grammar": {"format": layout, "coverage": coverage},
        "completion": completion,
        "generation_token_ids": [*completion.encode(), EOS_TOKEN_ID] if token_ids is None else token_ids,
    }


@pytest.fixture
def run(tiny_llama, tmp_path):
    app = typer.Typer()
    app.command()(replay)

    def run(cases):
        header = {"model_id": str(tiny_llama), "vocab_size": 300, "all_stop_token_ids": [EOS_TOKEN_ID]}
        (tmp_path / "cases.json").write_text(json.dumps(header | {"cases": cases}))
        return CliRunner().invoke(app, [str(tmp_path / "cases.json")], catch_exceptions=False)

    return run


def test_good_cases_pass(run):
    result = run({"whole": case("n=12;"), "partly covered": case("free text", coverage="after_reasoning")})
    assert (result.exit_code, result.output.count("PASS")) == (0, 2)
    assert ["masks not checked" in line for line in result.output.splitlines()[:2]] == [False, True]


def test_each_failure_names_its_token_and_the_text_before_it(run):
    failures = {
        "masked": (case("n=1x;"), "token 3 (id 120, 'x') is masked; the text before it: 'n=1'"),
        "early stop": (case("n=1"), "token 3 (id 258, '<|im_end|>') is masked"),
        "no stop": (case("n=1", token_ids=[*b"n=1;"]), "token 3 (id 59, ';') is the last, but doesn't end the match"),
        "other text": (case("n=2;", token_ids=[*b"n=1;", EOS_TOKEN_ID]), "token 2 (id 49, '1') is not what completion"),
        "longer text": (case("n=1;;", token_ids=[*b"n=1;", EOS_TOKEN_ID]), "token 4 (id 258"),
        "bad grammar": (case("a", {"type": "regex", "pattern": "("}, "after_reasoning"), "doesn't compile"),
        "too large": (case("a", {"type": "const_string", "value": "a" * 300_000}), "the limit is 256 KB"),
        "no tokens": (case("", token_ids=[]), "is empty"),
    }
    result = run({name: each for name, (each, _) in failures.items()} | {"good": case("n=1;")})
    *failed, passed, summary = result.output.splitlines()
    for line, (name, (_, message)) in zip(failed, failures.items(), strict=True):
        assert line.startswith(f"FAIL {name}")
        assert message in line
    assert passed.startswith("PASS good")
    assert (result.exit_code, summary) == (1, "1 of 9 cases passed")


@pytest.mark.parametrize(("cases", "message"), [({}, "no cases"), ({"a": {}}, "missing required field")])
def test_a_file_without_usable_cases_is_an_error(run, cases, message):
    with pytest.raises(OmniError, match=message):
        run(cases)
