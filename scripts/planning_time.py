"""Times the whole `rowsplit plan` command on headers of very large models, and prints a Markdown table.

    python scripts/planning_time.py [--runs 5] [--rig RIG ...] [--model NAME ...]

The files have the published shapes and no weights, so they take no room. Each figure is the median of the
CPU time of so many commands, which a busy machine changes less than it does the time on the clock. It exits
with 1 if any is over the limit.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from family_models import PUBLISHED, write_family

MODELS = ("DeepSeek-V3", "GLM-4.5-Air", "Qwen3.8-Flash-Next")
RIGS = ("4090,ram=512G", "2x3090,ram=512G", "h100-nvlink")
LIMIT_SECONDS = 2.0


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def plan_seconds(path, rig):
    before = children_seconds()
    command = [sys.executable, "-m", "rowsplit", "plan", str(path), "--rig", rig]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    # A model that does not fit has been sized all the same.
    if "\nfits " not in done.stdout:
        sys.exit(done.stderr)
    return children_seconds() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rig", action="append")
    parser.add_argument("--model", action="append", choices=PUBLISHED, metavar="NAME")
    args = parser.parse_args()
    rigs, worst = args.rig or RIGS, 0.0
    print("| model |", " | ".join(f"`{rig}`" for rig in rigs), "|")
    print("|" + " --- |" * (1 + len(rigs)))
    with tempfile.TemporaryDirectory() as folder:
        for name in args.model or MODELS:
            path = write_family(Path(folder, f"{name}.gguf"), PUBLISHED[name], "Q4_K_M", weights=False)
            row = [statistics.median(plan_seconds(path, rig) for _ in range(args.runs)) for rig in rigs]
            print(f"| {name} |", " | ".join(f"{seconds:.2f}" for seconds in row), "|", flush=True)
            worst = max(worst, *row)
    sys.exit(worst > LIMIT_SECONDS)


if __name__ == "__main__":
    main()
