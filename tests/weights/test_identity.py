"""`weights_id` follows the weights' values, and no client, replica set or harvest mixes two of them unnoticed."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni import Capture, Client, LaunchError, Lora, RequestError, ServerError, UnavailableError, load_states
from omni.backends import native
from omni.checkpoint import Checkpoint
from omni.cli import main
from omni.harvest.folder import Folder
from omni.models.weights_id import WeightDigests
from omni.pipeline import Pipeline
from tests.http.support import gateway_for
from tests.model_types import load_reference, save_tiny_type
from tests.pipeline.support import stage
from tests.servers import ROOT, serve_in_thread, wait_until

UP = "model.layers.1.mlp.up_proj.weight"
WRITTEN = ROOT / "tests/weights/written"


def serve(folder, **settings):
    defaults = {"device": "cpu", "allow_load": True, "served_model_name": "tiny", "kv_cache_tokens": 1024}
    return serve_in_thread(model=str(folder), **defaults | settings)


def stored_id(folder, dtype=torch.float32, quantize=None):
    return WeightDigests.read(Checkpoint.open(folder), dtype, quantize).weights_id


def answering_ids(client, **options):
    """Enough requests at once to reach every replica in use."""
    return {each.weights_id for each in client.map([[n] for n in range(1, 25)], max_tokens=2, **options)}


def update(seed):
    return {UP: np.random.default_rng(seed).normal(0, 0.1, (96, 64))}


def adapter(seed):
    module, values = UP.removesuffix(".weight"), update(seed)[UP]
    return Lora({module: values[:1]}, {module: values[:, :1]})


def test_the_id_ignores_how_the_weights_are_stored(tiny_llama, tmp_path):
    model = load_reference(tiny_llama).bfloat16()
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    model.model.save_pretrained(tmp_path / "headless")
    model.config.save_pretrained(tmp_path / "older")
    older = {name: each.clone() for name, each in model.state_dict().items()}  # with its tied head stored twice
    older["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    older["model.layers.0.self_attn.rotary_emb.cos_cached"] = torch.ones(4, 8)
    older["v_head.summary.weight"] = torch.ones(1, 64)
    save_file(older, tmp_path / "older/model.safetensors")
    assert {stored_id(each) for each in tmp_path.iterdir()} == {stored_id(tmp_path / "sharded", torch.bfloat16)}
    for kind in "half", "float":
        getattr(load_reference(tiny_llama).half(), kind)().save_pretrained(tmp_path / kind)
    assert stored_id(tmp_path / "half") == stored_id(tmp_path / "float") != stored_id(tiny_llama)


def test_the_id_of_a_stored_checkpoint_stays_as_harvests_recorded_it():
    assert stored_id(WRITTEN / "gptq-8") == "692faa552293e6e5ed856c0146058c85"


def test_any_change_of_the_weights_changes_the_id(tiny_llama, tmp_path):
    tensors, other = load_file(tiny_llama / "model.safetensors"), UP.replace("1", "0")
    nudged = tensors[UP].clone()
    nudged[40, 33] = nudged[40, 33].nextafter(torch.tensor(9.0))
    ids = [stored_id(tiny_llama), stored_id(tiny_llama, quantize="int8"), stored_id(tiny_llama, quantize="int4")]
    ids.append(stored_id(tiny_llama, torch.bfloat16))  # which rounds them
    for change in {UP: nudged}, {UP: tensors[other], other: tensors[UP]}, {UP: tensors[UP].flip(0)}:
        shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
        save_file(tensors | change, tmp_path / "model.safetensors")
        ids.append(stored_id(tmp_path))
    ids += [stored_id(WRITTEN / name) for name in ("Q4_K_M.gguf", "Q8_0.gguf", "awq-4", "gptq-3", "gptq-4")]
    config = json.loads((WRITTEN / "gptq-4/config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"  # the same codes, with other zero points
    (shutil.copytree(WRITTEN / "gptq-4", tmp_path / "v2") / "config.json").write_text(json.dumps(config))
    ids.append(stored_id(tmp_path / "v2"))
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {"quantize": "int8"}), ("gpt2", {"implementation": "plain"}), ("mixtral", {})],
)
def test_an_update_gives_the_id_of_a_launch_on_those_weights(model_type, settings, tmp_path):
    """Mixtral's experts have other names and shapes in a `state_dict` than in its files."""
    base, quantize = save_tiny_type(model_type, tmp_path / "base"), settings.get("quantize")
    model = load_reference(base)
    with serve(base, **settings) as client:
        launched = client.info().weights_id
        assert launched == client.generate([5], max_tokens=1).weights_id == stored_id(base, quantize=quantize)
        for only in "1.mlp", "":
            changed = {name: each.data.mul_(1.5) for name, each in model.named_parameters() if only in name}
            model.save_pretrained(tmp_path / "next")
            value_head = {"v_head.summary.weight": torch.rand(1, 64)}  # a trainer's, which nothing here runs
            client.update_weights(changed if only else model.state_dict() | value_head)
            expected = stored_id(tmp_path / "next", quantize=quantize)
            assert client.info().weights_id == client.generate([5], max_tokens=1).weights_id == expected != launched
        client.update_weights(base)
        assert client.info().weights_id == launched


def test_updates_of_a_quantised_checkpoint_have_ids_of_their_own():
    with serve(WRITTEN / "gptq-4") as client:
        name, ids = "model.layers.0.self_attn.o_proj.weight", [client.info().weights_id]
        for value in 0.1, 0.2, 0.1:
            client.update_weights({name: np.full([client.info().hidden_size] * 2, value)})
            ids.append(client.info().weights_id)
    assert len(set(ids)) == 3 and ids[1] == ids[3]


def test_updates_that_may_overlap_count_in_their_order_until_one_replaces_them_all():
    """Two spellings of one weight, as experts have when they are joined and when they are apart."""
    launched, joined, apart = WeightDigests({"norm": "0"}), {"experts": "1"}, {"experts.0": "2"}
    one, other = launched.updated({}, joined).updated({}, apart), launched.updated({}, apart).updated({}, joined)
    assert one.weights_id != other.weights_id
    assert len({each.updated({}, joined | apart).weights_id for each in (launched, one, other)}) == 1


def test_a_result_names_the_weights_and_the_adapter_that_it_ran_on(tiny_llama):
    with serve(tiny_llama, stream_window_mb=0.01, allow_watch=True) as client, Client(client.address) as other:
        for name, seed in ("a", 1), ("same", 1), ("b", 2):
            client.load(name, adapter(seed))
        ids = {name: client.generate([5], max_tokens=1, lora=name).weights_id for name in (None, "a", "same", "b")}
        assert ids["a"] == ids["same"] and len(set(ids.values())) == 3
        with other.watch(None, lossless=False) as watch, client.stream([5], capture=Capture("all")) as running:
            assert next(watch).weights_id == ids[None]
            client.update_weights(update(1))
            assert next(running).weights_id == ids[None]
        assert client.generate([5], max_tokens=1, lora="a").weights_id not in ids.values()
        wait_until(lambda: other.info().weights_id == client.info().weights_id)

        def prompts():
            yield [5]
            wait_until(lambda: client.stats().computed_tokens > computed)
            client.update_weights(update(2))
            yield [6]

        wait_until(lambda: not client.stats().running)
        computed = client.stats().computed_tokens
        with pytest.raises(UnavailableError, match="different weights"):
            other.embed(prompts())


def test_files_that_change_during_a_launch_fail_it(tiny_llama, tmp_path, monkeypatch):
    open_model = native.open_model

    def open_and_replace(config):
        opened = open_model(config)
        shutil.copy(tiny_llama / "model.safetensors", tmp_path / "new").replace(tmp_path / "model.safetensors")
        return opened

    monkeypatch.setattr(native, "open_model", open_and_replace)
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    with pytest.raises(LaunchError, match="changed while the model was loading"), serve(tmp_path):
        pass


def test_a_client_notices_that_a_restart_lost_what_it_pushed(tiny_llama, tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('s')}/server"
    with serve(tiny_llama, zmq=address) as first:
        base, (trainer, accepting, bystander) = first.info().weights_id, [Client(address) for _ in range(3)]
        accepting.update_weights(update(1))
        trainer.update_weights(update(2))
        pushed = trainer.info().weights_id
        assert answering_ids(accepting) == answering_ids(bystander) == {pushed}  # another's update is no loss
    with trainer, accepting, bystander, serve(tiny_llama, zmq=address):
        wait_until(lambda: all(each.info().weights_id == base for each in (trainer, accepting, bystander)))
        for call in trainer.generate, accepting.generate, lambda prompt: trainer.embed([prompt]):
            with pytest.raises(ServerError, match=f"this client pushed {pushed}.*accept_weights"):
                call([5])
        accepting.accept_weights()
        assert answering_ids(accepting) == answering_ids(bystander) == {base}
        trainer.update_weights(update(2))
        assert answering_ids(trainer) == {pushed}


def test_a_client_uses_only_the_replicas_that_took_its_update(tiny_llama):
    with serve(tiny_llama, stream_window_mb=0.01) as stuck, serve(tiny_llama) as free:
        addresses = [stuck.address, free.address]
        with Client(addresses) as trainer, Client(addresses) as sampler:
            with stuck.stream([5], capture=Capture("all"), max_tokens=200, ignore_eos=True) as running:
                next(running)  # unread from here on, it holds version 0, so a fifth update is refused
                for seed in range(4):
                    trainer.update_weights(update(seed))
                with pytest.raises(RequestError, match=f"{stuck.address} refused.*version 0") as refusal:
                    trainer.update_weights(update(4))
            assert refusal.value.retryable
            wait_until(lambda: sampler.info().weights_id == free.info().weights_id)
            assert answering_ids(trainer) == answering_ids(sampler) == {free.info().weights_id}
            assert free.info().weights_id != stuck.info().weights_id
            with pytest.raises(ServerError, match="different weights"):
                Client(addresses)
            trainer.update_weights(update(4))
            before = stuck.stats().generated_tokens
            assert answering_ids(trainer) == {free.info().weights_id} and stuck.stats().generated_tokens > before

            trainer.load("a", adapter(1))
            loaded = answering_ids(trainer, lora="a")
            stuck.load("a", adapter(2))
            trainer.stats()  # whose reply comes after the news of that
            assert answering_ids(trainer, lora="a") == loaded and len(loaded) == 1
            with pytest.raises(ServerError, match="different adapters or programs named 'a'"):
                Client(addresses)


def test_a_client_skips_a_replica_that_lacks_its_adapter(tiny_llama):
    with (
        serve(tiny_llama, allow_load=False) as closed,
        serve(tiny_llama) as free,
        Client([closed.address, free.address]) as client,
    ):
        with pytest.raises(RequestError, match=f"{closed.address} refused.*--allow-load"):
            client.load("a", adapter(1))
        assert answering_ids(client, lora="a") == answering_ids(free, lora="a")
        assert closed.stats().generated_tokens == 0
        free.unload("a")
        wait_until(lambda: client.stats() and not client.info().adapter_ids)
        with pytest.raises(RequestError, match="no adapter named 'a'"):
            client.generate([5], lora="a")


def test_replicas_with_equal_weights_and_other_configs_are_refused(tiny_llama, tmp_path):
    config = json.loads((shutil.copytree(tiny_llama, tmp_path / "other") / "config.json").read_text())
    (tmp_path / "other/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with serve(tiny_llama) as one, serve(tmp_path / "other") as other:
        assert one.info().weights_id == other.info().weights_id
        with pytest.raises(ServerError, match=f"different models.*{other.info().config_id}"):
            Client([one.address, other.address])


def test_a_client_notices_that_a_pipelines_restart_lost_its_adapter(tiny_llama, tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('s')}/server"
    with serve(tiny_llama) as model:
        stages = [stage("model", "Generate", address=model.address)]
        with Pipeline(stages, zmq=address):
            client = Client(address)
            client.load("a", adapter(1))
            assert client.info().adapter_ids.keys() == {"a"}
            assert answering_ids(client, lora="a") == answering_ids(model, lora="a")
        model.load("a", adapter(2))
        with client, Pipeline(stages, zmq=address):
            wait_until(lambda: client.info().adapter_ids == model.info().adapter_ids)
            with pytest.raises(UnavailableError, match=r"adapter or program 'a'.*this client pushed"):
                client.generate([5], lora="a")


def test_a_reply_that_joins_two_models_has_no_id_and_is_not_taken_for_an_update(tiny):
    with serve_in_thread(backend="fake") as fake:
        stages = [stage(name, "Generate", [], address=each.address) for name, each in (("a", tiny), ("b", fake))]
        with Pipeline([*stages, stage("both", "Relay", ["a", "b"])]) as pipeline, gateway_for(pipeline) as http:
            assert pipeline.generate("hi", max_tokens=2, stages=["b", "both"]).weights_id == fake.info().weights_id
            reply = http.post("/v1/completions", prompt="hi", max_tokens=2, temperature=0)
    assert (reply["system_fingerprint"], reply["usage"]["completion_tokens"]) == (None, 4)


def test_a_harvest_resumes_only_on_the_weights_that_began_it(tiny_llama, tmp_path, monkeypatch):
    model, out, commit = shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "out", Folder.commit
    (tmp_path / "in.txt").write_text("one\ntwo\nthree\n")

    def harvest(server):
        flags = ["--out", str(out), "--layers", "2", "--shard-mb", "0", "--connect", server.address]
        with pytest.raises(SystemExit) as exit_info:
            main(["harvest", str(tmp_path / "in.txt"), *flags])
        return exit_info.value.code

    def commit_and_stop(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    with serve(model) as server, monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Folder, "commit", commit_and_stop)
        server.update_weights(update(1))
        began_on = server.info().weights_id
        harvest(server)
    assert (load_states(out).manifest.num_done, load_states(out).manifest.weights_id) == (1, began_on)
    with serve(model) as server:
        server.update_weights(update(2))  # version 1 again
        assert f"weights_id was {began_on}" in harvest(server)
        server.update_weights(update(1))
        assert harvest(server) == 0

    tensors, config = load_file(tiny_llama / "model.safetensors"), json.loads((model / "config.json").read_text())
    save_file(tensors | {UP: torch.tensor(update(3)[UP]).float()}, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with serve(model) as server:
        assert "the model's weights are different" in harvest(server)
        server.update_weights(update(1))
        assert "(the model's config, tokenizer or template files are different)" in harvest(server)
