"""What a guide may cost the step loop. Each slow guide here only gets slower, so any machine reaches the limit."""

import pytest

from omni import Guide, RequestError
from omni.guided.constraint import SlowGuideError
from omni.kernels.masks import full_bitmask
from omni.server.detokenizer import Detokenizer
from tests.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE

AMBIGUOUS = "root ::= word*\nword ::= [a-z ]+ | word word"


def test_a_slow_mask_fails_its_request_and_spares_the_loop_the_other_choices(language):
    compiled, bitmask = language(grammar=AMBIGUOUS).compiled, full_bitmask(1, VOCAB_SIZE)
    compiled.max_mask_s = 0.002
    first, second = compiled.start(), compiled.start()
    with pytest.raises(SlowGuideError, match=r"the limit is 0\.002 s \(--guide-mask-s\)"):
        while first.accept(ord("a")):
            first.fill(bitmask, 0)
    with pytest.raises(SlowGuideError, match="another request with the same guide"):
        second.fill(bitmask, 0)
    language(regex="a+").compiled.start().fill(bitmask, 0)


def test_a_slow_validation_spares_the_loop_the_other_choices(language, byte_tokenizer):
    compiled = language(json={"type": "string", "pattern": "^((a*)*b|a*c)$"}).compiled
    texts = [compiled.start().guard(Detokenizer(byte_tokenizer.decoder(False), [])) for _ in range(2)]
    for text in texts:
        for token_id in [*b'"', *b"a" * 64, *b'c"', EOS_TOKEN_ID]:
            text.push(token_id)
    with pytest.raises(SlowGuideError, match=r"^validating the output took over"):
        texts[0].finish("stop")
    with pytest.raises(SlowGuideError, match="another request with the same guide"):
        texts[1].finish("stop")


def test_a_guide_whose_masks_are_slow_from_the_start_is_refused(smollm):
    with pytest.raises(RequestError, match=r"masking one token took .*--guide-mask-s"):
        smollm.generate("Hello", guide=Guide(regex="([a-z]+ ?){1,50}"))
    assert smollm.generate("Hello", guide=Guide(regex="[a-z]+( [a-z]+)*"), max_tokens=4).text
