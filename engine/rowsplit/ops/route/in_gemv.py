"""Lets a lone token's GEMV of the experts' gate and up choose the experts itself.

That saves a kernel in every layer. Each of its work-groups ranks the experts, and one of them stores the
routing for later kernels.
"""

from dataclasses import replace

from rowsplit.device import Device
from rowsplit.program import Launch, ProgramStep

_RANKING_BYTES_PER_EXPERT, _OTHER_LOCAL_BYTES = 16, 18 << 10
"""Upper bounds, in local memory. The latter is mostly for a format's grid."""


def with_routing_in_gemv(device: Device, run: list[ProgramStep]) -> list[ProgramStep]:
    kept: list[ProgramStep] = []
    for step in run:
        before = kept[-1] if kept else None
        if isinstance(before, Launch) and isinstance(step, Launch) and _can_merge(device, before, step):
            kept[-1] = _merged(before, step)
        else:
            kept.append(step)
    return kept


def _can_merge(device: Device, route: Launch, gemv: Launch) -> bool:
    if device.kind != "gpu" or (route.kernel.entry, gemv.kernel.entry) != ("route", "matvec"):
        return False
    routing, *inputs = (each for each in route.arguments[:-2] if isinstance(each, str))
    defines = dict(gemv.kernel.defines)
    more_bytes = _RANKING_BYTES_PER_EXPERT * int(defines["EXPERTS"]) + _OTHER_LOCAL_BYTES
    return (
        # Several tokens have too many work-groups, which would all repeat the choice.
        bool(defines["INWARD"] and not defines["SEVERAL"])
        and routing in gemv.arguments
        # An input is dead once it is routed, so the GEMV's output may have been given its buffer.
        and set(inputs).isdisjoint(gemv.arguments)
        and gemv.kernel.large_local_bytes + more_bytes <= device.local_bytes
    )


def _merged(route: Launch, gemv: Launch) -> Launch:
    defines = {**dict(route.kernel.defines), **dict(gemv.kernel.defines), "ROUTES": 1}
    *shared, entry = gemv.kernel.files
    files = (*shared, route.kernel.files[-2], entry)
    merged = replace(gemv.kernel, files=files, defines=tuple(sorted(defines.items())))
    # The last two of route's arguments give the count of rows, which is one.
    return replace(gemv, kernel=merged, arguments=(*route.arguments[:-2], *gemv.arguments))
