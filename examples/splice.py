"""Generate through a spliced autoencoder, in one request: the model goes on from its output at every token.

python examples/splice.py [--connect ADDRESS]
"""

import argparse

import numpy as np
from autoencoder import PROMPT, SITE, train

from omni import Capture, Client, Engine, Program, programs

REPLY = {"max_tokens": 16, "ignore_eos": True}


def states_of_samples(client: Client) -> np.ndarray:
    samples = [{"prompt": PROMPT, "seed": seed} for seed in range(96)]
    options = {"temperature": 1, "max_tokens": 33, "ignore_eos": True, "capture": Capture(SITE, "generated")}
    return np.concatenate([result.hidden[SITE] for result in client.map(samples, **options)])


def main(client: Client, steps: int) -> None:
    features, _ = train(states_of_samples(client), steps, count=512, top_k=64)
    features.site = SITE
    plain = client.generate(PROMPT, **REPLY)
    capture = Capture([SITE, "features", "error"], "generated")
    spliced = client.generate(PROMPT, program=programs.splice(features, "generated"), capture=capture, **REPLY)
    output, values, error = spliced.hidden.values()
    assert np.allclose(output, programs.decode(features, values), atol=1e-3)  # the site itself is now the decoder's

    favourite = int(values.sum(axis=0).argmax())

    def amplified(sites) -> None:
        values = programs.encode(features, sites[SITE])
        values[:, favourite] *= 30
        sites[SITE] = programs.decode(features, values)

    louder = client.generate(PROMPT, program=Program(amplified, "generated"), **REPLY)
    lost = np.linalg.norm(error) / np.linalg.norm(output + error)
    print(
        f"{PROMPT}...\nplain: {plain.text!r}\nspliced: {spliced.text!r}\nfeature {favourite} times 30: {louder.text!r}"
    )
    print(f"The splice used {np.count_nonzero(values.any(axis=0))} features, and lost {lost:.0%} of the states' norm.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", help="a running server of SmolLM2-135M-Instruct; default: start one")
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    with Client(arguments.connect) if arguments.connect else Engine() as client:
        main(client, arguments.steps)
