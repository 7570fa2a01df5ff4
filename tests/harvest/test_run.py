import itertools
import json
import os
import random
import resource
import signal
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from omni import Capture, Client, Engine, RequestError, ServerError, load_states
from omni.harvest import run
from omni.harvest.corpus import Corpus
from omni.harvest.errors import HarvestError
from omni.harvest.folder import Folder
from omni.harvest.manifest import Settings, read_manifest
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match

# Dies as it is about to open, rename or remove an output file for the nth time. A timer could miss the run altogether.
DOOMED = """
import itertools, os, signal, sys
from omni.cli import main

moment, out, moments = int(sys.argv.pop(1)), sys.argv[sys.argv.index("--out") + 1], itertools.count()

def watch(event, arguments):
    if event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith(out) and next(moments) == moment:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main()
"""


def command(server, source, out, *flags, program=("-m", "omni")):
    arguments = [sys.executable, *program, "harvest", source, "--out", out, "--connect", server.address, *flags]
    return list(map(str, arguments))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def tiny(tiny_llama):
    """Not the shared server, which would keep a killed client's requests until their lease ran out."""
    with serve_in_thread(
        model=str(tiny_llama), device="cpu", max_num_batched_tokens=64, kv_cache_tokens=8192
    ) as server:
        yield server


def test_a_harvest_killed_three_times_equals_an_undisturbed_one_and_transformers(
    tiny, tiny_reference, harvest, write_rows, tmp_path
):
    chance = random.Random(0)
    rows = [chance.choices(range(256), k=chance.randint(1, 40)) for _ in range(50)]
    rows[5] = rows[30] = [999]
    source, out, flags = write_rows(rows, "input_ids"), tmp_path / "killed", ["--layers", "1,final", "--shard-mb", 0.02]
    for moment in chance.sample(range(12, 40), 3):
        killed = subprocess.run(command(tiny, source, out, *flags, program=("-c", DOOMED, moment)), capture_output=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        with pytest.raises(HarvestError, match="isn't harvested yet"):
            load_states(out)[-1]
    assert "Resuming" in harvest(tiny, source, *flags, out=out).log

    resumed, whole = load_states(out), load_states(harvest(tiny, source, *flags).out)
    assert resumed.manifest == whole.manifest
    assert contents(out).keys() == contents(tmp_path / "out").keys()
    assert resumed.failures == whole.failures and list(resumed.failures) == [5, 30]
    for row in set(range(len(rows))) - {5, 30}:
        result, expected = resumed[row], tiny_reference.states(rows[row])
        assert (result.prompt_token_ids, result.positions.tolist()) == (rows[row], list(range(len(rows[row]))))
        for layer in (1, "final"):
            assert_rows_match(result.hidden[layer], expected[layer])
            assert_rows_match(result.hidden[layer], whole[row].hidden[layer])


@pytest.mark.parametrize("format_name", ["omni", "speculators", "specforge", "saelens"])
def test_stopping_between_a_shard_and_its_commit_leaves_no_trace(
    fake, harvest, write_rows, tmp_path, monkeypatch, format_name
):
    source = write_rows(["" if row % 4 == 1 else f"row {row} " * row for row in range(1, 12)])
    flags = ["--layers", "1,4", "--format", format_name, "--shard-mb", 0.01, "--max-tokens", 3, "--temperature", 1]
    whole = harvest(fake, source, *flags, out=tmp_path / "whole")
    publish, turns = Folder._publish, itertools.count()

    def fail_every_other_time(folder, manifest):
        if next(turns) % 2:
            raise OSError(28, "No space left on device")
        publish(folder, manifest)

    monkeypatch.setattr(Folder, "_publish", fail_every_other_time)
    num_stops = 0
    while "No space left" in str((resumed := harvest(fake, source, *flags)).status):
        num_stops += 1
    assert num_stops > 4 and resumed.status == whole.status == 3
    assert contents(resumed.out) == contents(whole.out)


def test_a_write_that_runs_out_of_room_stops_the_harvest_and_it_resumes(fake, harvest, write_rows, tmp_path):
    source, out, flags = write_rows(["a", "b", "c" * 400, "d"]), tmp_path / "full", ["--layers", 1, "--shard-mb", 0]
    stopped = subprocess.run(
        command(fake, source, out, *flags),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert stopped.returncode == 1 and "run again to resume" in stopped.stderr and "Traceback" not in stopped.stderr
    assert read_manifest(out).num_done == 2
    assert harvest(fake, source, *flags, out=out).status == 0
    assert contents(out) == contents(harvest(fake, source, *flags).out)


def test_losing_the_server_stops_the_harvest_and_fails_no_row(fake, write_rows, tmp_path):
    corpus, settings = Corpus(write_rows(f"row {row}" for row in range(300))), Settings(layers=[1])
    with Engine("fake", backend="fake", max_num_seqs=2) as doomed, Client(doomed.address, reconnect_s=0.2) as client:

        class Killer(run.Observer):
            def on_row(self, outcome):
                if outcome.row == 20:
                    os.kill(doomed.pid, signal.SIGKILL)

        with pytest.raises(ServerError):
            run.harvest(client, corpus, tmp_path / "out", settings, shard_bytes=2000, observer=Killer())
    assert 0 < read_manifest(tmp_path / "out").num_done < 300
    manifest = run.harvest(fake, corpus, tmp_path / "out", settings)
    assert (manifest.num_done, manifest.num_failed) == (300, 0)


def test_a_draining_server_stops_the_harvest_and_fails_no_row(fake, write_rows, tmp_path):
    corpus, settings = Corpus(write_rows(f"row {row}" for row in range(100))), Settings(layers=[1])
    with (
        Engine("fake", backend="fake", max_num_seqs=2, stream_window_mb=0.01) as server,
        server.stream("unread, so that the drain lasts", max_tokens=1000, capture=Capture("all")),
    ):

        class Drainer(run.Observer):
            def on_row(self, outcome):
                if outcome.row == 20:
                    os.kill(server.pid, signal.SIGTERM)

        with pytest.raises(ServerError, match="shutting down"):
            run.harvest(server, corpus, tmp_path / "out", settings, shard_bytes=2000, observer=Drainer())
    assert 0 < read_manifest(tmp_path / "out").num_done < 100
    manifest = run.harvest(fake, corpus, tmp_path / "out", settings)
    assert (manifest.num_done, manifest.num_failed) == (100, 0)


def test_a_failed_step_costs_only_the_row_that_fails_again_and_so_does_an_overflow(fake, write_rows, tmp_path):
    faults = Counter(bystander=1, culprit=2)

    class Faulty(Client):
        def map(self, prompts, **options):
            for outcome in super().map(prompts, **options):
                text = bytes(outcome.prompt_token_ids).decode()
                outcome.hidden[1][0, 0] = np.inf if text == "huge" else 0
                faults[text] -= 1
                yield ServerError("the step failed") if faults[text] >= 0 else outcome

    with Faulty(fake.address) as client:
        corpus = Corpus(write_rows(["bystander", "culprit", "huge", "fine"]))
        run.harvest(client, corpus, tmp_path / "out", Settings(layers=[1]))
    reasons = load_states(tmp_path / "out").failures
    assert reasons == {1: "the step failed", 2: "layer 1 holds NaN or infinity in float32"}


def test_failed_rows_are_reported_by_number_and_the_rest_go_on(fake, harvest, write_rows):
    done = harvest(fake, write_rows(["first", "x" * 600, None, ["[/bold]"], "last"]), "--layers", 2)
    states = load_states(done.out)
    assert done.status == 3
    assert "row 1 failed" in done.log and "--max-length" in done.log and "[/bold]" in done.log
    assert [json.loads(line)["row"] for line in (done.out / "failures.jsonl").read_text().splitlines()] == [1, 2, 3]
    assert len(states) == 5 and states[-1].prompt_token_ids == list(b"last")
    with pytest.raises(RequestError, match="row 2 failed: the prompt is empty"):
        states[2]
    with pytest.raises(IndexError):
        states[5]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--positions", "0,-1"], {"positions": [0, -1]}),
        (["--positions", "7"], {"positions": [7]}),
        (["--pool", "mean"], {"pool": "mean"}),
        (["--dtype", "bfloat16"], {"dtype": "bfloat16"}),
    ],
)
def test_items_are_what_the_client_returns(fake, harvest, write_rows, flags, options):
    texts = ["one", "número dos", "3"]
    done = harvest(fake, write_rows(texts), "--layers", "embed,-1", "--max-tokens", 4, *flags)
    results = fake.map(texts, max_tokens=4, capture=Capture(["embed", -1], **options))
    for item, expected in zip(load_states(done.out), results, strict=True):
        for name in ("prompt_token_ids", "token_ids", "text", "finish_reason"):
            assert getattr(item, name) == getattr(expected, name)
        np.testing.assert_array_equal(item.positions, expected.positions, strict=True)
        assert item.data["loss_mask"].tolist() == [False] * len(item.prompt_token_ids) + [True] * 4
        for layer, states in expected.hidden.items():
            np.testing.assert_array_equal(item.hidden[layer], states.astype(np.float32), strict=True)
            assert item.hidden[layer].flags.writeable


def test_replies_that_end_at_once_are_counted(smollm, harvest, write_rows, tmp_path):
    flags = "--layers", 1, "--max-tokens", 2
    plain = harvest(smollm, write_rows(["What is pasta?", "Pasta is made of"]), *flags, out=tmp_path / "plain")
    assert plain.status == 0 and "1 of this run's replies ended at their first token" in plain.log
    chat = write_rows([[{"role": "user", "content": "What is pasta?"}]], "messages")
    assert "ended" not in harvest(smollm, chat, *flags).log


def test_max_length_keeps_the_first_tokens_and_the_estimate_counts_them(fake, harvest, write_rows):
    done = harvest(fake, write_rows(["abc" * 300] * 100), "--layers", "all", "--max-length", 10)
    assert load_states(done.out)[99].prompt_token_ids == list(b"abcabcabca")
    assert f"an estimated {100 * 10 * 5 * 32 * 4 / 1000} kB" in done.log


def test_replicas_share_the_rows(fake, harvest, write_rows):
    with Engine("fake", backend="fake", max_model_len=512) as second:
        done = harvest(fake, write_rows(f"{row} row" for row in range(200)), "--layers", 1, "--connect", second.address)
        assert second.stats().computed_tokens > 50
    assert [bytes(item.prompt_token_ids) for item in load_states(done.out)] == [b"%d row" % row for row in range(200)]


def test_a_finished_harvest_is_left_alone_and_other_settings_are_refused(fake, harvest, write_rows):
    before = contents(harvest(fake, write_rows(["a", "b"]), "--layers", 1).out)
    assert harvest(fake, write_rows(["a", "b"]), "--layers", 1).status == 0
    assert "layers was [1] and is now [2]" in harvest(fake, write_rows(["a", "b"]), "--layers", 2).status
    refused = harvest(fake, write_rows(["a", "c"]), "--layers", 1)
    assert "the input's rows are different" in refused.status
    assert contents(refused.out) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs --layers"),
        (["--layers", 9], "layer 9 is out of range"),
        (["--layers", 1, "--format", "npz"], "'npz' is unknown"),
        (["--layers", 1, "--dtype", "int8"], "'int8' is unknown"),
        (["--layers", 1, "--context-size", 4], "--context-size doesn't apply"),
        (["--layers", 1, "--temperature", 1], "give --max-tokens"),
        (["--format", "specforge", "--pool", "mean"], "--pool doesn't apply"),
    ],
)
def test_bad_settings_are_refused_before_the_folder_is_made(fake, harvest, write_rows, flags, message):
    refused = harvest(fake, write_rows(["a"]), *flags)
    assert message in refused.status and not refused.out.exists()


def test_a_folder_with_other_files_or_another_writer_is_refused(fake, harvest, write_rows, tmp_path):
    source, second = write_rows(["a"]), []
    assert "holds input.jsonl and no harvest" in harvest(fake, source, "--layers", 1, out=tmp_path).status

    class Rival(run.Observer):
        def on_row(self, outcome):
            second.append(harvest(fake, source, "--layers", 1))

    run.harvest(fake, Corpus(source), tmp_path / "out", Settings(layers=[1]), observer=Rival())
    assert "another harvest is writing" in second[0].status


def test_memory_does_not_grow_with_the_corpus(write_rows, tmp_path):
    source = write_rows(f"{row:0100}" for row in range(400))
    with Engine("fake", backend="fake", max_num_seqs=4) as engine:
        tracemalloc.start()
        run.harvest(engine, Corpus(source), tmp_path / "out", Settings(layers=["all"]), shard_bytes=1 << 18)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < sum(map(len, contents(tmp_path / "out").values())) / 6


def test_a_fresh_process_loads_bfloat16_states_without_torch_or_datasets(fake, harvest, write_rows):
    out = harvest(fake, write_rows(["a"]), "--layers", 1, "--dtype", "bfloat16").out
    script = "import omni, sys; omni.load_states(sys.argv[1])[0]; print({'torch', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, out], text=True).strip() == "set()"


def test_generating_replaces_the_reply_that_a_chat_ends_with(fake, harvest, write_rows):
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}, {"from": "gpt", "value": "Ho"}]
    source = write_rows([[question, answer], shared, [question, answer, question, answer], [answer]], "messages")
    states = load_states(harvest(fake, source, "--layers", 1, "--max-tokens", 8).out)
    for row, asked in enumerate([[question], [question], [question, answer, question]]):
        expected = fake.generate(asked, max_tokens=8)
        assert (states[row].prompt_token_ids, states[row].text) == (expected.prompt_token_ids, expected.text)
        assert states[row].data["loss_mask"][-9:].tolist() == [False] + [True] * 8
    assert "nothing to reply to" in states.failures[3]
