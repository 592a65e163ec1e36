"""Holds `rowsplit plan`'s decode speed against the measured one, and `auto` against the manual choices.

    python scripts/predictions.py MODEL                       every way to use this machine's devices
    python scripts/predictions.py MODEL --memory gpu0=3G      the same, with a cap
    python scripts/predictions.py MODEL gpu0 gpu0+cpu0:row    auto against these choices
    python scripts/predictions.py MODEL gpu0/2:tensor --transport host --prefill      as separate cards

It exits with 1 if a prediction is off by over 20%, or auto is over 10% behind the best.
"""

import argparse
import sys
import time
from contextlib import closing
from dataclasses import replace

from rowsplit.cli.plan import dry_run
from rowsplit.gguf.header import read_header
from rowsplit.harness.bench import BenchSpec, measure
from rowsplit.hub.resolve import resolve_model
from rowsplit.models.registry import build_model
from rowsplit.options import CHOICES, Options
from rowsplit.runtime.launch.host_survey import find_devices
from rowsplit.runtime.model_runner import open_runner

PREDICTION_TOLERANCE, AUTO_TOLERANCE = 0.2, 0.1


def manual_choices(options):
    names = [device.name for device in find_devices(options).devices]
    together = "+".join(names) if len(names) > 1 else f"{names[0]}/2"
    splits = [f"{together}:{mode}" for mode in ("row", "tensor", "layer")]
    return [names[0], *splits, *names[1:]]


def with_choice(options, choice):
    devices, _, split = choice.rpartition(":")
    if split not in CHOICES["split"]:
        devices, split = choice, "auto"
    caps = options.memory_caps
    if isinstance(caps, dict) and devices:
        present = {name for group in Options(devices).spec for name in group}
        options = replace(options, memory={name: cap for name, cap in caps.items() if name in present})
    return replace(options, devices=devices or None, split=split)


def measured_speeds(header, options, predicted, prefill):
    steps = max(8, min(128, int(0.4 * predicted)))
    with closing(open_runner(header, options)) as runner:
        result = measure(runner, BenchSpec(512 if prefill else 0, steps))
    return result.decode.median, result.prefill and result.prefill.median


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("choices", nargs="*", metavar="DEVICES[:SPLIT]")
    parser.add_argument("--memory")
    parser.add_argument("--driver", default="auto")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--prefill", action="store_true", help="time prefill too, which compiles more")
    parser.add_argument("--seconds", type=float, default=45, help="begin no choice after this long")
    args = parser.parse_intermixed_args()

    began, header = time.monotonic(), read_header(resolve_model(args.model))
    model = build_model(header)
    options = Options(
        memory=args.memory,
        driver=args.driver,
        transport=args.transport,
        context=512,
        step_tokens=512 if args.prefill else 16,
    )
    seen, decodes, misses = {}, {}, []
    print(f"{'choice':<22} {'predicted':>9} {'measured':>9} {'off':>5}  weights")
    for choice in ["auto", *(args.choices or manual_choices(options))]:
        if time.monotonic() - began > args.seconds:
            print(f"{choice:<22} not run: out of time")
            continue
        chosen = with_choice(options, choice)
        report = dry_run(model, chosen)
        if not report["fits"]:
            print(f"{choice:<22} does not fit")
            continue
        predicted, working = report["predicted"], [s for s in report["sessions"] if s["weight_bytes"]]
        split = ", ".join(f"{session['name']} {session['share']:.1%}" for session in working)
        split += f" ({report['split']})" if len(working) > 1 else ""
        if split not in seen:
            seen[split] = measured_speeds(header, chosen, predicted["decode"], args.prefill)
        decodes[choice], prefill = seen[split]
        misses.append(off := predicted["decode"] / decodes[choice] - 1)
        misses += [predicted["prefill"] / prefill - 1] if prefill else []
        split += (
            f"; prefill {predicted['prefill']:,.0f} predicted, {prefill:,.0f} measured" if prefill else ""
        )
        print(
            f"{choice:<22} {predicted['decode']:9.1f} {decodes[choice]:9.1f} {off:+5.0%}  {split}",
            flush=True,
        )
    if "auto" not in decodes:
        sys.exit("auto was not run")
    worst, behind = max(map(abs, misses)), 1 - decodes["auto"] / max(decodes.values())
    print(f"worst prediction: {worst:.0%} off; auto: {behind:.0%} behind the best")
    print(f"took {time.monotonic() - began:.0f} s")
    sys.exit(worst > PREDICTION_TOLERANCE or behind > AUTO_TOLERANCE)


if __name__ == "__main__":
    main()
