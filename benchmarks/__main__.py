"""Run the named benchmarks, or all of them, and rewrite their tables in docs/benchmarks.md."""

import importlib
import re
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

PAGE_PATH = Path(__file__).parent.parent / "docs" / "benchmarks.md"
DEFAULT_COLUMNS = ("work", "Bidwright", "peer", "ratio", "target")  # a module's COLUMNS overrides these


def main(names: list[str]) -> None:
    """Run each module in `names`, and replace the table that follows its `<!-- name -->` marker."""
    for name in names or re.findall(r"<!-- (\w+) -->", PAGE_PATH.read_text()):
        module = importlib.import_module(f"benchmarks.{name}")
        columns = getattr(module, "COLUMNS", DEFAULT_COLUMNS)
        lines = [f"| {' | '.join(columns)} |", "| --- " * len(columns) + "|"]
        with tempfile.TemporaryDirectory(prefix="bidwright-bench-") as temp_directory:
            for row in module.run_benchmark(Path(temp_directory)):
                lines.append(f"| {' | '.join(astuple(row))} |")
                print(lines[-1], flush=True)
        prefix, marker, suffix = PAGE_PATH.read_text().partition(f"<!-- {name} -->\n")
        if marker:
            PAGE_PATH.write_text(prefix + marker + "\n".join(lines) + "\n" + re.sub(r"\A(\|.*\n)*", "", suffix))


if __name__ == "__main__":
    main(sys.argv[1:])
