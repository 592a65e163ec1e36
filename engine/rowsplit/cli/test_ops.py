"""`rowsplit test-ops`: checks, times or lists the kernels of this machine's devices."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rowsplit.cli.shared import DevicesFlag, DriverFlag
from rowsplit.device import Device
from rowsplit.errors import InputError
from rowsplit.harness.cases import all_cases, variants
from rowsplit.harness.check import Verdict, check_buckets, check_cases
from rowsplit.harness.perf import OpTiming, time_cases
from rowsplit.harness.support import support_table
from rowsplit.ops.common.case import Case
from rowsplit.options import Options
from rowsplit.planning.sessions import session_specs
from rowsplit.runtime.launch.host_survey import find_devices

MODES = ("test", "perf", "support")
_FORMER_NAMES = {"pick": "gather_rows", "excerpt": "slice_columns"}
"""Release 0.1.0 called two ops otherwise."""


def test_ops(
    op: Annotated[str | None, typer.Option(help="Only this op.")] = None,
    type_name: Annotated[str | None, typer.Option("--type", help="Only this weight type.")] = None,
    variant: Annotated[
        str | None, typer.Option(help="Only this variant. Perf and support take the best.")
    ] = None,
    mode: Annotated[str, typer.Option(metavar="|".join(MODES))] = "test",
    large: Annotated[bool, typer.Option("--large", help="Test at an 8B model's shapes instead.")] = False,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Test instead that every bucket gives the same bits.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    devices: DevicesFlag = None,
    driver: DriverFlag = None,
    kernel_cache: Annotated[Path | None, typer.Option(help="Where compiled kernels are kept.")] = None,
) -> None:
    """Check every kernel against NumPy, whole and split, or time it."""
    mode = mode.lower()
    if mode not in MODES:
        raise InputError(f"--mode is {mode!r}; it takes {', '.join(MODES)}.")
    cases = [case for case in all_cases() if case.large == (large or mode == "perf")]
    op = op and _FORMER_NAMES.get(op.lower(), op)
    cases = _only(cases, "--op", op, [case.op for case in cases])
    cases = _only(cases, "--type", type_name, [case.type_name for case in cases])
    options = Options(devices, driver=driver or "auto", kernel_cache=kernel_cache)
    chosen = _devices(options)
    offers = [_variants(device, variant, only_best=mode != "test") for device in chosen]

    results: list[dict[str, Any]] = []
    if mode == "support":
        results = _support([named for offered in offers for named in offered.items()], cases, as_json)
    else:
        run = time_cases if mode == "perf" else check_buckets if deterministic else check_cases
        for device, offered in zip(chosen, offers, strict=True):
            for result in run(device, offered, cases, seed, options.kernel_folder):
                results.append(asdict(result))
                print(_line(result), file=sys.stderr if as_json else sys.stdout, flush=True)

    failures = sum(bool(result.get("failure")) for result in results)
    if as_json:
        print(
            json.dumps({"version": 1, "mode": mode, "seed": seed, "failures": failures, "results": results})
        )
    elif mode == "test":
        print(f"{len(results) - failures} passed, {failures} failed")
    if failures:
        raise typer.Exit(1)


def _only(items: list[Any], flag: str, wanted: str | None, keys: Sequence[str]) -> list[Any]:
    found = [
        item for item, key in zip(items, keys, strict=True) if wanted is None or key.lower() == wanted.lower()
    ]
    if not found:
        raise InputError(
            f"{flag} is {wanted!r}; here it takes {', '.join(filter(None, dict.fromkeys(keys)))}."
        )
    return found


def _devices(options: Options) -> list[Device]:
    found = find_devices(options)
    if options.spec is None:
        found.require_device()
    named = {session.device.name for session in session_specs(options.spec or (), found)}
    return [device for device in found.devices if not named or device.name in named]


def _variants(device: Device, wanted: str | None, *, only_best: bool) -> dict[str, Device]:
    offered = variants(device)
    return dict(_only(list(offered.items()), "--variant", wanted, list(offered))[: 1 if only_best else None])


def _support(
    columns: Sequence[tuple[str, Device]], cases: Sequence[Case], quiet: bool
) -> list[dict[str, Any]]:
    """A column is a variant's name, and a device as that variant."""
    table = support_table([device for _, device in columns], cases)

    def show(cells: Iterable[str]) -> None:
        if not quiet:
            print("".join(f"{cell:<{26 if n else 16}}" for n, cell in enumerate(cells)).rstrip())

    show(["op", *(f"{device.name} ({name})" for name, device in columns)])
    for (op, type_name), kernels in table.items():
        show([f"{op} {type_name}", *(" ".join(names) for names in kernels.values())])
    return [{"op": op, "type": type_name, "kernels": kernels} for (op, type_name), kernels in table.items()]


def _line(result: Verdict | OpTiming) -> str:
    what = f"{result.device} {result.variant:<10} {result.op:<9} {result.type:<7} {result.case:<38}"
    if isinstance(result, OpTiming):
        rates = f"{result.bytes_per_second / 1e9:9.1f} GB/s {result.flops_per_second / 1e9:11.1f} GFLOP/s"
        return f"{what} {result.rows:4} rows {result.seconds * 1e6:10.1f} us {rates}"
    ratio = ",".join(f"{share:g}" for share in result.ratio)
    return f"{what} {ratio:<10} " + (
        f"FAILED: {result.failure}" if result.failure else f"ok {result.error:.1e}"
    )
