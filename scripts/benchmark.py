"""Produce the tables of docs/performance.md, with llama.cpp beside them where it is installed.

    benchmark.py gpu MODELS [--only TEXT] [--peer "python llama_cpp_bench.py"]
    benchmark.py cpu MODELS --peer "python llama_cpp_bench.py"

MODELS is a folder with llama-8b-Q4_K_M.gguf and the others named below. A row is left out if its file is
missing, or if its variant is not a lesser one of this machine's device. Figures are those of `rowsplit
bench`. PEER is a command that takes bench's arguments and prints its JSON; all rows and the peer take turns,
so that a noisy machine is as noisy for each.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from rowsplit.gguf.header import read_header
from rowsplit.harness.bench import BenchSpec, measure
from rowsplit.harness.cases import variants
from rowsplit.options import Options
from rowsplit.runtime import model_runner
from rowsplit.runtime.launch.host_survey import find_devices

USUAL, LONG = BenchSpec(), BenchSpec(prompt=2048)
DEEP, DEEPER = BenchSpec(prompt=2048, generate=32, depth=8192), BenchSpec(prompt=0, generate=32, depth=32000)
FOUR, EIGHT = BenchSpec(prompt=0, streams=4), BenchSpec(prompt=0, streams=8)
MANY, CROWD = BenchSpec(prompt=0, generate=64, streams=32), BenchSpec(0, 32, depth=1000, streams=128)
PREFILL, DECODE = BenchSpec(generate=0, repeats=1), BenchSpec(prompt=0, generate=32)
EIGHT_B = "llama-8b-Q4_K_M"
ROWS = {
    "gpu": [
        (EIGHT_B, "gpu0", {}, [USUAL, DEEP, DEEPER, FOUR, EIGHT, MANY, CROWD]),
        (EIGHT_B, "gpu0", {"kv_type": "q8_0"}, [BenchSpec(prompt=32000, generate=0)]),
        (EIGHT_B, "gpu0", {"deterministic": True}, [USUAL, DEEP, MANY]),
        (EIGHT_B, "gpu0", {"driver": "opencl"}, [USUAL]),
        (EIGHT_B, "gpu0", {"variant": "sm_86"}, [USUAL]),
        (EIGHT_B, "gpu0", {"variant": "sm_75"}, [USUAL]),
        (EIGHT_B, "gpu0", {"variant": "portable", "driver": "opencl"}, [USUAL]),
        (EIGHT_B, "gpu0/2", {}, [LONG]),
        (EIGHT_B, "gpu0/2", {"transport": "peer"}, [LONG]),
        (EIGHT_B, "gpu0/4", {"transport": "peer", "split": "tensor"}, [LONG]),
        (EIGHT_B, "gpu0/2", {"transport": "host"}, [LONG]),
        (EIGHT_B, "gpu0/2", {"transport": "host", "split": "tensor"}, [LONG]),
        (EIGHT_B, "gpu0/4", {"transport": "host", "split": "tensor"}, [LONG]),
        ("llama-8b-Q8_0", "gpu0", {}, [USUAL]),
        ("llama-1b-Q4_K_M", "gpu0", {}, [USUAL, MANY]),
        ("qwen3-30b-a3b-Q4_K_M", "gpu0", {}, [USUAL, FOUR, MANY]),
        ("qwen3.5-9b-Q4_K_M", "gpu0", {}, [USUAL, MANY]),
        ("glm-4.7-flash-Q4_K_M", "gpu0", {}, [USUAL]),
    ],
    "cpu": [
        ("llama-1b-Q4_K_M", "cpu0", {}, [PREFILL, DECODE]),
        ("llama-1b-Q4_K_M", "cpu0", {"variant": "avx512"}, [PREFILL, DECODE]),
        ("llama-1b-Q4_K_M", "cpu0", {"variant": "avx2"}, [PREFILL, DECODE]),
        ("llama-1b-Q4_K_M", "cpu0/2", {}, [DECODE]),
        ("smollm2-135m-Q8_0", "cpu0", {}, [PREFILL, DECODE]),
        ("granite-1b-a400m-Q4_0", "cpu0", {}, [PREFILL, DECODE]),
        ("granite-1b-a400m-Q4_0", "cpu0", {"variant": "avx2"}, [PREFILL, DECODE]),
    ],
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("kind", choices=ROWS)
parser.add_argument("models", type=Path)
parser.add_argument("--only", default="", help="rows whose label has this text")
parser.add_argument("--peer")
parser.add_argument("--turns", type=int, default=1)
args = parser.parse_args()


def load(path, devices, workloads, variant=None, **given):
    """A `variant` is the device with fewer abilities, as in `rowsplit test-ops`."""
    context = max(workload.context for workload in workloads)
    sizes = {
        "context": context,
        "kv_tokens": max(context, *(workload.kv_tokens(256) for workload in workloads)),
        "streams": max(32, *(workload.streams for workload in workloads)),
    }
    options = Options(devices, **{"split": "row", "draft": "none", "prompt_cache": 0, **sizes, **given})
    usual = model_runner.survey_for_load

    def survey(*arguments):
        found, without = usual(*arguments)
        lesser = (variants(device).get(variant, device) for device in found.devices)
        return replace(found, devices=tuple(lesser)), without

    with patch.object(model_runner, "survey_for_load", survey):
        return model_runner.open_runner(read_header(path), options)


@cache
def lesser_variants(driver):
    devices = find_devices(Options(f"{args.kind}0", driver=driver)).devices
    return {name for device in devices if device.kind == args.kind for name in list(variants(device))[1:]}


def peer_rates(path, workload):
    sizes = {**asdict(workload), "prompt": workload.prompt or 1, "generate": workload.generate or 1}
    flags = [f"--{name}={sizes[name]}" for name in ("prompt", "generate", "depth", "streams")]
    return json.loads(subprocess.check_output([*shlex.split(args.peer), path, *flags]))


def report(label, model, workload, bandwidth, turns):
    for part, case in (
        ("prefill", f"prefill {workload.prompt}"),
        ("decode", f"decode, {workload.streams} at depth {workload.depth}"),
    ):
        if getattr(turns[0][0], part) is None:
            continue
        runs = [run for result, _ in turns for run in getattr(result, part).runs]
        ours = statistics.median(runs)
        peer = f"{statistics.median(rates[part] for _, rates in turns):,.1f}" if turns[0][1] else ""
        share = (
            f"{ours / workload.streams * model.bytes_per_token / bandwidth:.0%}" if part == "decode" else ""
        )
        print(
            f"| {label} | {case} | {ours:,.1f} | {(max(runs) - min(runs)) / ours:.1%} | {peer} | {share} |",
            flush=True,
        )


print("| model, devices, options | case | tokens/s | spread | llama.cpp | of memory bandwidth |")
print("| --- " * 6 + "|")
measured, taken = None, defaultdict(list)
for name, devices, given, workloads in ROWS[args.kind] * args.turns:
    label, path = (
        ", ".join((name, devices, *(f"{key}={value}" for key, value in given.items()))),
        args.models / f"{name}.gguf",
    )
    if "variant" in given and given["variant"] not in lesser_variants(given.get("driver", "auto")):
        continue
    if args.only in label and path.exists():
        with closing(load(path, devices, workloads, **given)) as model:
            measured = measured or (model.sessions[0].device, model.measure_bandwidth())
            for workload in workloads:
                turns, with_peer = taken[label, workload], args.peer and "/" not in devices
                turns.append((measure(model, workload), with_peer and peer_rates(path, workload)))
                if len(turns) == args.turns:
                    report(label, model, workload, measured[1], turns)
if measured:
    print(f"\n{measured[0]}, reading memory at {measured[1] / 1e9:,.1f} GB/s")
