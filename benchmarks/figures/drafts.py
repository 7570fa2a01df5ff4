"""What the `ngram` draft gains, beside llama.cpp with its own lookup."""

from collections.abc import Iterator
from functools import partial

from benchmarks.peers import systems
from benchmarks.peers.gguf_files import gguf_file
from benchmarks.reporting import Table, ratio
from benchmarks.servers import Bench
from benchmarks.timing import THREE_LAYERS, in_turns, prompt, time_at
from omni import Engine
from omni.cli.bench import Job
from omni.config import DEFAULT_MODEL

PASSAGE = (
    "The lighthouse on the northern cape was built in 1871, after two cargo ships were lost on the reef in a winter. "
    "Its first keeper lived there alone for nineteen years, and kept a diary of every vessel that passed. Food came "
    "by boat each month when the weather allowed, and in bad years he grew potatoes behind the wall. The lamp burned "
    "whale oil, then paraffin, and was converted to electricity in 1934. The last keeper left in 1988, when the light "
    "was automated. Today the building holds a small museum, and the diary can be read in the room where he wrote it."
)
CHATS = {
    "Rewriting a text": f"{PASSAGE}\n\nRepeat the text above, with its spelling corrected.",
    "Writing new text": "What is important to know about owls?",
}
NEW_TOKENS = 128
LOOKUP = "--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "12"


def measure(bench: Bench) -> Iterator[Table]:
    def answer(timer: systems.Timer, text: str) -> float:
        chat = bench.smollm.tokenize([{"role": "user", "content": text}])
        return timer([Job(prompt(1) + chat, NEW_TOKENS)])  # with its own first token, so that no prefix is cached

    rows = []
    with (
        Engine(device="cpu", draft="ngram") as drafting,
        systems.llama_cpp(gguf_file(DEFAULT_MODEL, "F16"), *LOOKUP) as peer,
    ):
        timers = [partial(time_at, each.address, capture=THREE_LAYERS) for each in (bench.smollm, drafting)] + [peer]
        for label, text in CHATS.items():
            plain, *others = in_turns({each: partial(answer, each, text) for each in timers}, bench.rounds).values()
            rows.append([label, *(ratio(plain, each) for each in others)])
    yield Table("drafts", ["speed over ours with no draft", "`--draft ngram`", "llama.cpp with its lookup"], rows)
