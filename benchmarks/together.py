"""Seeded sessions of random features together, each checked against hooks on transformers and PEFT.

Any other flag is a setting of the server, and takes a value: --device cuda, or --overlap true.
"""

import argparse
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import transformers
import yaml

from tests.together.session import run_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=52, help="how many seeds")
    parser.add_argument("--rounds", type=int, default=3, help="of each session. In a round, the client does everything")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="of a row's norm. The default suits float32")
    arguments, rest = parser.parse_known_args()
    flags, values = rest[::2], rest[1::2]
    if len(flags) != len(values) or not all(flag.startswith("--") for flag in flags):
        parser.error(f"give each of the server's settings as --NAME VALUE, not as {' '.join(rest)}")
    settings = {flag[2:].replace("-", "_"): yaml.safe_load(value) for flag, value in zip(flags, values, strict=True)}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tally, failed = Counter[str](), []
    for seed in range(arguments.first, arguments.first + arguments.count):
        with tempfile.TemporaryDirectory() as folder:
            try:
                tally += run_session(seed, Path(folder), arguments.rounds, arguments.tolerance, **settings)
            except Exception:
                traceback.print_exc()
                failed.append(seed)
        print(f"seed {seed}: {'FAILED' if seed in failed else 'passed'}", flush=True)
    print("\n".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(f"{arguments.count - len(failed)} of {arguments.count} sessions passed. Failed seeds: {failed or 'none'}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
