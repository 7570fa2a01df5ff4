"""What a draft gains and costs, beside llama.cpp with its own lookup."""

import argparse
import contextlib
import statistics
from functools import partial

from benchmarks import peers
from benchmarks.gguf_files import gguf_file
from benchmarks.ours import time_on
from omni import Engine
from omni.cli.bench import Job, workload
from omni.config import DEFAULT_MODEL

PASSAGE = (
    "The lighthouse on the northern cape was built in 1871, after two cargo ships were lost on the reef in a winter. "
    "Its first keeper lived there alone for nineteen years, and kept a diary of every vessel that passed. Food came "
    "by boat each month when the weather allowed, and in bad years he grew potatoes behind the wall. The lamp burned "
    "whale oil, then paraffin, and was converted to electricity in 1934. The last keeper left in 1988, when the light "
    "was automated. Today the building holds a small museum, and the diary can be read in the room where he wrote it."
)
CHATS = {
    "rewriting": [f"{PASSAGE}\n\nRepeat the text above, with its spelling corrected."],
    # None of these topics is among those that `examples/train_draft.py` trains on.
    "new text": [f"What is important to know about {topic}?" for topic in ("owls", "opera", "submarines")],
}
NEW_TOKENS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", nargs="+", default=["ngram"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(Engine(device="cpu", draft=name)) for name in (None, *arguments.drafts)}
        timers = {name: partial(time_on, engine) for name, engine in engines.items()}
        for kind in () if arguments.no_peer else ("ngram-simple", "ngram-map-k"):
            lookup = "--spec-type", kind, f"--spec-{kind}-size-n", "3", f"--spec-{kind}-size-m", "12"
            timers[f"llama.cpp, {kind}"] = stack.enter_context(
                peers.llama_cpp(gguf_file(DEFAULT_MODEL, "F16"), *lookup)
            )
        for name, texts in (*CHATS.items(), ("uniform", [])):
            prompts = [engines[None].tokenize([{"role": "user", "content": text}]) for text in texts]
            before = {draft: engine.stats() for draft, engine in engines.items()}
            times: dict[str | None, list[float]] = {system: [] for system in (timers if prompts else engines)}
            for turn in range(arguments.rounds):
                # Each round has its own first token, so that no prefix is cached.
                runs = [[Job([200 + turn, *each], NEW_TOKENS)] for each in prompts] or [workload(name)]
                for system, own in times.items():
                    own.append(sum(map(timers[system], runs)))
            for system, own in times.items():
                speed = statistics.median(plain / each for plain, each in zip(times[None], own, strict=True))
                line = f"{name:10} {system or 'no draft':26} {statistics.median(own):6.2f} s {speed:5.2f}x"
                if system in arguments.drafts:
                    tokens, drafted, accepted = (
                        getattr(engines[system].stats(), field) - getattr(before[system], field)
                        for field in ("generated_tokens", "drafted_tokens", "accepted_tokens")
                    )
                    line += f", {accepted} of {drafted} guesses right, {tokens / (tokens - accepted):.2f} tokens a step"
                print(line, flush=True)


if __name__ == "__main__":
    main()
