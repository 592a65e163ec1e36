"""`rowsplit devices`: what can be named in `--devices`, and why anything else cannot."""

import json
from typing import Annotated

import typer

from rowsplit.cli.shared import DriverFlag
from rowsplit.drivers.discovery import survey
from rowsplit.options import Options


def devices(
    driver: DriverFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List this machine's devices."""
    found = survey(Options(driver=driver or "auto").driver)
    if as_json:
        listed = [device.to_json() for device in found.devices]
        print(json.dumps({"version": 1, "devices": listed, "problems": found.problems}))
        return
    for device in found.devices:
        units = f"{device.units} {'cores' if device.kind == 'cpu' else 'SMs' if device.sm else 'units'}"
        abilities = [f"sm_{device.sm}"] if device.sm else [name for name in device.features if "avx" in name]
        facts = [device.label, units, f"{device.memory_bytes / 2**30:.1f} GiB", *abilities]
        print(f"{device.name}  {', '.join(facts)}\n      {device.driver} driver: {device.runtime or 'NumPy'}")
    for problem in found.problems:
        print(f"note: {problem}")
