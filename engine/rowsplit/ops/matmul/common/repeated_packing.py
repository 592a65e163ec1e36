"""Packs activations once for matmuls that follow each other and read the same ones."""

from rowsplit.program import Launch, ProgramStep


def _is_routed(packing: Launch) -> bool:
    """An experts' matmul counts on the kernel before it, since that has waited for the routing."""
    defines = dict(packing.kernel.defines)
    return bool(defines.get("USED") or defines.get("COPIES"))


def without_repeated_packing(run: list[ProgramStep]) -> list[ProgramStep]:
    """A matmul overwrites neither its input nor what was packed of it, so both outlast it."""
    kept: list[ProgramStep] = []
    packed, readers = None, 0
    for step in run:
        if isinstance(step, Launch) and step.kernel.entry in ("pack_int8", "pack_f16"):
            same = (step.kernel, step.groups, step.arguments)
            is_repeat = same == packed and readers == 1 and not _is_routed(step)
            packed, readers = same, 0
            if is_repeat:
                continue
        else:
            packed, readers = packed if isinstance(step, Launch) else None, readers + 1
        kept.append(step)
    return kept
