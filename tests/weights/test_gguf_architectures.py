"""Files from llama.cpp's own converter, against transformers on the checkpoints that they were made from.

`benchmarks gguf-architectures` does the same with the types that only `llama-quantize` writes.
"""

import shutil

import gguf
import pytest
import torch
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata
from transformers import AutoTokenizer

from omni import Capture, LaunchError
from omni.checkpoint import Checkpoint
from omni.kernels.quantized import stored_bytes, widened
from omni.models.formats import tensor_readers
from omni.models.weights_id import WeightDigests, watch_weight_files
from omni.tokenizer.pretrained import PretrainedTokenizer
from tests.models.driver import assert_matches_reference, load, random_sequences
from tests.servers import serve_in_thread
from tests.tiny_models import Reference, assert_rows_match
from tests.weights.converted import CASES, convert, save_cases, save_dequantized
from tests.weights.tiny_tokenizers import TEXTS

SEQUENCES = random_sequences(40, 3)


@pytest.fixture(autouse=True)
def private_descriptions(files, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", files / "assets")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    (root / "parts").mkdir()
    flags = "--split-max-tensors", "12", "--no-tensor-first-split"
    convert([*save_cases(root, ["f32", "q8_0"]), ("lfm2", root / "lfm2", root / "parts/lfm2.gguf", "f32", *flags)])
    return root


@pytest.mark.parametrize("name", CASES)
def test_a_converted_file_equals_its_checkpoint(name, files):
    assert_matches_reference(load(files / f"{name}-f32.gguf"), Reference(files / name), SEQUENCES)


@pytest.mark.parametrize("name", [name for name in CASES if name != "gemma3-62-blocks"])
def test_a_quantized_file_equals_its_dequantized_weights_and_stays_coded(name, files, tmp_path):
    path = files / f"{name}-q8_0.gguf"
    assert_matches_reference(load(path), Reference(save_dequantized(files / name, path, tmp_path / "plain")), SEQUENCES)
    num_bytes = sum(stored_bytes(read()) for read in tensor_readers(Checkpoint.open(path)).values())
    assert num_bytes <= 1.15 * sum(int(each.n_bytes) for each in gguf.GGUFReader(path).tensors)


def test_a_large_tensor_is_the_same_when_it_is_read_in_pieces(files, monkeypatch):
    readers = tensor_readers(Checkpoint.open(files / "gpt-oss-mxfp4-q8_0.gguf"))
    whole = {name: read() for name, read in readers.items()}
    monkeypatch.setattr("omni.gguf.tensors._UNPACKED_AT_ONCE", 100 * 256)
    for name, read in readers.items():
        assert stored_bytes(weight := read()) == stored_bytes(whole[name])
        assert widened(weight).equal(widened(whole[name]))


def test_a_prompt_past_the_short_context_takes_the_long_factors(files):
    prompt = random_sequences(90)[0]
    with serve_in_thread(model=str(files / "phi3-long-rope-f32.gguf"), device="cpu", max_model_len=128) as client:
        result = client.generate(prompt, max_tokens=0, capture=Capture(["final"]))
    assert_rows_match(result.hidden["final"], Reference(files / "phi3-long-rope").states(prompt)["final"])


def rewritten(path, target, keys):
    """A key that is None is left out."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    given = {key: each for key, each in keys.items() if each is not None}
    details = {key: MetadataDetails(gguf.GGUFValueType.get_type(each), each) for key, each in given.items()}
    assert keys.keys() - given.keys() <= reader.fields.keys()
    copy_with_new_metadata(reader, writer, details, list(keys.keys() - given.keys()))
    return target


def test_gpt_oss_from_a_converter_that_dropped_truncate_equals_its_checkpoint(files, tmp_path):
    path = rewritten(files / "gpt-oss-f32.gguf", tmp_path / "a.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert_matches_reference(load(path), Reference(files / "gpt-oss"), SEQUENCES)


def test_qwen3_5_from_a_converter_that_gave_only_an_interval_equals_its_checkpoint(files, tmp_path):
    keys = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}
    path = rewritten(files / "qwen35-f32.gguf", tmp_path / "a.gguf", keys)
    assert_matches_reference(load(path), Reference(files / "qwen35"), SEQUENCES)


def test_gemma3_with_the_keys_of_googles_own_files_equals_its_checkpoint(files, tmp_path):
    keys = {"tokenizer.ggml.add_space_prefix": None, "gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}
    path, text = rewritten(files / "gemma3-f32.gguf", tmp_path / "a.gguf", keys), "<start_of_turn>user\nfox"
    expected = AutoTokenizer.from_pretrained(files / "gemma3").encode(text, add_special_tokens=False)
    assert PretrainedTokenizer(Checkpoint.open(path)).encode(text, add_special_tokens=False) == expected
    assert_matches_reference(load(path), Reference(files / "gemma3"), SEQUENCES)


def test_experts_with_a_shared_one_of_no_width_as_in_qwen3_coder_equal_their_checkpoint(files, tmp_path):
    path = rewritten(
        files / "qwen3moe-f32.gguf", tmp_path / "a.gguf", {"qwen3moe.expert_shared_feed_forward_length": 0}
    )
    assert_matches_reference(load(path), Reference(files / "qwen3moe"), SEQUENCES)


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("gemma3", {"gemma3.attn_logit_softcapping": 50.0}, "sets gemma3.attn_logit_softcapping"),
        ("gemma4-experts", {"gemma4.rope.dimension_count_swa": 8}, "dimension_count_swa is 8"),
        ("gemma4-shared-kv", {"gemma4.attention.shared_kv_layers": 0}, "ffn_gate.weight has the shape"),
        ("gpt-oss", {"gpt-oss.attention.head_count_kv": 1}, "attn_qkv.weight has 128 rows"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, "sliding_window is 8"),
        ("lfm2", {"lfm2.block_count": 3}, "has 2 values for 3 blocks"),
        ("lfm2moe", {"lfm2moe.expert_gating_func": 1}, "expert_gating_func is 1"),
        ("qwen3moe", {"qwen3moe.expert_weights_scale": 2.0}, "sets qwen3moe.expert_weights_scale"),
        ("qwen3moe", {"qwen3moe.expert_shared_feed_forward_length": 8}, "feed_forward_length is 8"),
        ("qwen3moe", {"qwen3moe.block_count": 10**9}, "tensors for 1000000000 blocks"),
        ("qwen35", {"qwen35.nextn_predict_layers": 3}, "no blocks of a language model"),
        ("qwen3moe", {"qwen3moe.block_count": 1}, "has the tensor blk.1."),
    ],
)
def test_a_setting_that_is_not_followed_or_does_not_fit_is_refused_by_name(name, keys, words, files, tmp_path):
    with pytest.raises(LaunchError, match=words):
        Checkpoint.open(rewritten(files / f"{name}-f32.gguf", tmp_path / "a.gguf", keys))


def test_experts_whose_halves_differ_in_type_are_refused(files, tmp_path):
    reader, writer = gguf.GGUFReader(files / "qwen3moe-f32.gguf"), gguf.GGUFWriter(tmp_path / "a.gguf", "qwen3moe")
    coded = {each.name: each for each in gguf.GGUFReader(files / "qwen3moe-q8_0.gguf").tensors}
    reader.tensors = [coded[each.name] if "up_exps" in each.name else each for each in reader.tensors]
    copy_with_new_metadata(reader, writer, {}, [])
    with pytest.raises(LaunchError, match="are F32 and Q8_0, and must have one type"):
        Checkpoint.open(tmp_path / "a.gguf")


@pytest.fixture
def parts(files, tmp_path):
    return sorted(shutil.copytree(files / "parts", tmp_path / "parts").iterdir())


def test_a_split_model_loads_from_any_part_or_from_its_folder(parts, files):
    (parts[0].parent / "mmproj-F16.gguf").touch()
    assert len(parts) == 3
    for name in parts[0], parts[2], parts[0].parent:
        assert_matches_reference(load(name), Reference(files / "lfm2"), SEQUENCES)


def test_every_part_counts_towards_the_weights_id(parts):
    before, check_unchanged = WeightDigests.read(Checkpoint.open(parts[0]), torch.float32), watch_weight_files(parts[0])
    parts[2].write_bytes(parts[2].read_bytes()[:-4] + bytes(4))
    assert WeightDigests.read(Checkpoint.open(parts[0]), torch.float32).weights_id != before.weights_id
    with pytest.raises(LaunchError, match=f"{parts[2].name} changed"):
        check_unchanged()


def test_a_part_that_is_missing_renamed_or_misplaced_is_refused_by_name(parts):
    with pytest.raises(LaunchError, match=r"a\.gguf is part 1 of 3, so its name must end in -00001-of-00003\.gguf"):
        Checkpoint.open(shutil.copy(parts[0], parts[0].with_name("a.gguf")))
    shutil.copy(parts[1], parts[2])
    with pytest.raises(LaunchError, match=f"{parts[2].name} is part 2 of 3"):
        Checkpoint.open(parts[0])
    parts[1].unlink()
    with pytest.raises(LaunchError, match=f"no file .*{parts[1].name}: keep all 3 parts"):
        Checkpoint.open(parts[0])


@pytest.mark.parametrize("name", {case.family: name for name, case in CASES.items()}.values())
def test_texts_chats_and_end_tokens_are_those_of_the_checkpoint(name, files):
    ours, original = PretrainedTokenizer(Checkpoint.open(files / f"{name}-f32.gguf")), files / name
    theirs, chat = AutoTokenizer.from_pretrained(original), [{"role": "user", "content": text} for text in TEXTS]
    assert ours.eos_token_ids == Checkpoint.open(original).eos_token_ids
    assert ours.render_chat(chat) == theirs.apply_chat_template(chat, tokenize=False)
    for text in *TEXTS, ours.render_chat(chat):
        token_ids = ours.encode(text, add_special_tokens=True)
        assert token_ids == theirs.encode(text)
        assert ours.decode(token_ids, skip_special_tokens=True) == theirs.decode(token_ids, skip_special_tokens=True)
