"""A census of the published chat templates in TRL's package that support tools.

With each, a tiny model is steered to write a thought and a call, and then a thought and an answer, just as the template
renders them. A token is a byte or one of the template's marks, so a stream is split at every place that it can be.
"""

import sys
import tempfile
from typing import Annotated

import typer

from benchmarks.reporting import outcomes
from tests.chat_templates import NAMES, Template, try_template


def main(names: Annotated[list[str] | None, typer.Argument(help="Without .jinja. Default: all.")] = None) -> None:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for template in (each for each in map(Template, names or NAMES) if each.supports_tools):
            verdict = try_template(template, folder)
            found[template.name] = verdict.partition(":")[0]
            print(f"{template.name}: {verdict}", flush=True)
    print(f"\n{outcomes('templates', found.items())}")
    sys.exit("wrong" in found.values())
