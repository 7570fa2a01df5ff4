import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from omni.backends.fake import CharacterTokenizer
from omni.server.detokenizer import Detokenizer
from omni.tokenizer.pretrained import IncrementalDecoder

SEEDED = settings(derandomize=True, deadline=None, database=None)


def byte_level():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    codec = Tokenizer(models.BPE(vocabulary, []))
    codec.decoder = decoders.ByteLevel()
    return codec, [ord("a")]


def sentencepiece_like():
    codec = Tokenizer(
        models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}, [], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    codec.decoder = decoders.Sequence(steps)
    return codec, [256]


def pieces(make, token_ids):
    decoder = IncrementalDecoder(*make(), skip_special_tokens=True)
    return [*map(decoder.push, token_ids), decoder.flush()]


@pytest.mark.parametrize("make", [byte_level, sentencepiece_like])
@SEEDED
@given(text=st.text("a é日🙂\ufffd"))
def test_text_comes_back_whole_a_byte_at_a_time(make, text):
    assert "".join(pieces(make, text.encode())) == text


@SEEDED
@given(data=st.lists(st.sampled_from(list("aé🙂".encode()))).map(bytes))
def test_invalid_bytes_decode_as_python_decodes_them(data):
    assert "".join(pieces(byte_level, data)) == data.decode(errors="replace")
    pieces(sentencepiece_like, data)


def test_a_run_of_replacement_characters_does_not_stall():
    assert len("".join(pieces(byte_level, "\ufffd".encode() * 20)[:-1])) >= 18


def test_a_reply_keeps_its_leading_space():
    assert pieces(sentencepiece_like, [256, 256]) == [" a", " a", ""]


@SEEDED
@given(text=st.text("abc", max_size=20), stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    detokenizer, seen, streamed = Detokenizer(CharacterTokenizer().decoder(True), stops), "", ""
    for character in text:
        seen += character
        streamed += detokenizer.push(ord(character))
        assert detokenizer.stopped == any(stop in seen for stop in stops)
        if detokenizer.stopped:
            break
    end = min((seen.index(stop) for stop in stops if stop in seen), default=len(seen))
    assert streamed + detokenizer.finish("stop") == seen[:end]
