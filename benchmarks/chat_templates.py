"""A census of the published chat templates in TRL's package that support tools.

With each, a tiny model is steered to write a thought and a call, and then a thought and an answer, just as the template
renders them. A token is a byte or one of the template's marks, so a stream is split at every place that it can be.
"""

import argparse
import sys
import tempfile
from collections import Counter

from tests.chat_templates import NAMES, Template, try_template


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, help="of templates, without .jinja")
    templates = [each for each in map(Template, parser.parse_args().names) if each.supports_tools]
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for template in templates:
            verdict = try_template(template, folder)
            counts[verdict.partition(":")[0]] += 1
            print(f"{template.name}: {verdict}", flush=True)
    print(f"{len(templates)} templates:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
