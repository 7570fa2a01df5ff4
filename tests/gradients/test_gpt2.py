import re

import pytest

from omni import Engine
from tests.gradients.support import asking, assert_like_autograd, expected_for
from tests.harvest.test_examples import output_of
from tests.model_types import load_reference

GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def gpt2():
    with Engine(GPT2, device="cpu") as engine:
        yield engine


def test_every_site_of_gpt2_is_right_cold_and_cached_beside_another_request(gpt2):
    prompt = "When John and Mary went to the shops on a rainy day in the spring of that year, John gave the bag to"
    sites, model = list(gpt2.info().sites), load_reference(GPT2)
    with gpt2.stream("A neighbour", max_tokens=900, ignore_eos=True):
        cold, cached = (gpt2.generate(prompt, max_tokens=3, **asking(sites)) for _ in range(2))
    assert gpt2.stats().cached_tokens == 3 * 16  # the cold one's second pass finds its first
    expected = expected_for(model, cold, paths=set(sites) & dict(model.named_modules()).keys())
    for result in cold, cached:
        assert_like_autograd(result, expected)


@pytest.mark.slow
def test_attribution_patching_finds_the_heads_that_real_patching_does(gpt2, tmp_path):
    _, estimated, _, real, _ = output_of("attribution_patching.py", gpt2, "--plot", tmp_path / "plot.png").splitlines()
    heads = [set(re.findall(r"(\S+) \(([+-])", line)) for line in (estimated, real)]
    assert heads[0] == heads[1] and len(heads[0]) == 10 and heads[0] >= {("9.9", "-"), ("8.6", "-"), ("10.7", "+")}
    assert (tmp_path / "plot.png").stat().st_size
