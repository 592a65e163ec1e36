"""Time a model's first layers under other kernel tunings, one line for each, to choose the numbers in ops/.

    tune.py MODEL --rows 1 "" "in_flight_kib=64,rounds=2"
    tune.py MODEL --rows 512 --kernels "tokens=128,step=64"

A tuning sets fields of GemvTuning (for one row), RingTuning (up to 8), Int8Tuning, Sm90Tuning or Sm80Tuning.
The time per layer is that of replayed batches; the times per kernel come from a profile, in which kernels do
not overlap.
"""

import argparse
import re
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from rowsplit.gguf.header import read_header
from rowsplit.harness.cases import variants
from rowsplit.models.registry import build_model
from rowsplit.ops.common.builder import BODY
from rowsplit.ops.common.step_metadata import PAGE_TOKENS, STEP, step_table
from rowsplit.ops.matmul import gemm_int8, gemm_ring, gemv
from rowsplit.ops.matmul.gemm_mma import sm80, sm90
from rowsplit.options import Options
from rowsplit.planning.planner import plan_fixed
from rowsplit.planning.topology import build_topology
from rowsplit.runtime.deployment import Deployment
from rowsplit.runtime.launch.host_survey import find_devices
from rowsplit.runtime.supervisor import Supervisor
from rowsplit.step import Span

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model")
parser.add_argument("tunings", nargs="*", default=[""])
parser.add_argument("--rows", type=int, default=1)
parser.add_argument("--streams", action="store_true", help="each row is a sequence of its own")
parser.add_argument("--depth", type=int, default=64)
parser.add_argument("--layers", type=int, default=8)
parser.add_argument("--devices", default="gpu0")
parser.add_argument("--driver", default="auto")
parser.add_argument("--variant", help="as in test-ops, such as sm_86 or portable")
parser.add_argument("--deterministic", action="store_true")
parser.add_argument("--kernels", action="store_true", help="also give each kernel's time")
args = parser.parse_intermixed_args()


def first_layers(header):
    """The last layer's body stops after attention, so one more is kept than is wanted."""
    count = args.layers + 1
    kept = {
        n: t for n, t in header.tensors.items() if not n.startswith("blk.") or int(n.split(".")[1]) < count
    }
    kept.pop("output.weight", None)
    kept["token_embd.weight"] = replace(
        kept["token_embd.weight"], shape=(1024, kept["token_embd.weight"].shape[1])
    )
    return replace(
        header, tensors=kept, metadata={**header.metadata, f"{header.architecture}.block_count": count}
    )


def lowered_with(tuning):
    fields = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", tuning)}

    def tuned(usual, *where):
        found = usual(*where)
        return replace(found, **{name: value for name, value in fields.items() if hasattr(found, name)})

    with ExitStack() as patches:
        for module in [gemv, gemm_ring] if args.rows == 1 else [gemm_ring, gemm_int8, sm80, sm90]:
            patches.enter_context(patch.object(module, "tuning_for", partial(tuned, module.tuning_for)))
        lowered = plan_fixed(model, options, topology).lowered

    def only_this_bucket(program):
        rows, run = next((rows, run) for rows, run in program.sections[BODY].items() if rows >= args.rows)
        return replace(program, sections={BODY: {rows: run}})

    return replace(lowered, programs=list(map(only_this_bucket, lowered.programs)))


def seconds(deployment, times):
    began = time.perf_counter()
    for submitted in [deployment.submit(STEP, table, [(BODY, args.rows)], flops=1e12) for _ in range(times)]:
        submitted.result()
    return (time.perf_counter() - began) / times


def kernel_times(deployment):
    found = defaultdict(list)
    for _ in range(2):
        spans = (
            deployment.submit(STEP, table, [(BODY, args.rows)], flops=1e12, profile=True).result().results[0]
        )
    for kind, label, start, end in spans:
        layer, _, name = label.split()[-1].split("+")[0].rpartition(".")
        tensor = header.tensors.get(f"blk.{layer}.{name.replace('attn_q', 'attn_v')}.weight")
        short = name.split("_")[-1] + (f":{tensor.type_name}" if tensor and kind.startswith("mat") else "")
        found[
            short
            if kind.startswith(("mat", "few", "many", "tiled", "rope", "att"))
            else f"{kind[:4]}:{short}"
        ].append(end - start)
    return " ".join(
        f"{name} {statistics.median(each) * 1e6:.1f}" for name, each in found.items() if len(each) > 1
    )


header = first_layers(read_header(args.model))
model = build_model(header)
streams, length = (args.rows, 1) if args.streams else (1, args.rows)
pages = -(-(args.depth + length) // PAGE_TOKENS)
spans = [Span(range(5, 5 + length), args.depth, range(n * pages, (n + 1) * pages), 0) for n in range(streams)]
table = step_table(spans)
options = Options(
    args.devices,
    context=pages * PAGE_TOKENS,
    kv_tokens=streams * pages * PAGE_TOKENS,
    driver=args.driver,
    step_tokens=max(args.rows, 32),
    streams=max(streams, 32),
    draft="none",
    prompt_cache=0,
    deterministic=args.deterministic,
)
found = find_devices(options)
if args.variant:
    found = replace(found, devices=tuple(variants(device)[args.variant] for device in found.devices))
topology = build_topology(options, found)
with closing(Supervisor(topology.sessions, options.kernel_folder)) as supervisor:
    for tuning in args.tunings:
        deployment = Deployment(supervisor, lowered_with(tuning))
        deployment.loaded.result()
        times = max(1, int(0.02 / seconds(deployment, 2)))
        best = min(seconds(deployment, times) for _ in range(4)) / (args.layers + 0.3)
        print(f"{tuning or 'as shipped'}: {best * 1e6:.1f} us a layer", flush=True)
        if args.kernels:
            print("   ", kernel_times(deployment), flush=True)
