"""Sections that join others into one batch, since a GPU idles between two batches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rowsplit.ops.common.builder import BODY, HEAD, SAMPLE
from rowsplit.program import Program, ProgramStep

WHOLE_STEP, WHOLE_STEP_ROWS = "whole step", 8
"""A step of decode with its sampling, for up to so many streams. A longer step would gain too little."""

Buckets = Mapping[int, tuple[ProgramStep, ...]]


def joined(sections: Mapping[str, Buckets], names: Sequence[str], most_rows: int) -> Buckets:
    """It has the buckets of its parts, up to `most_rows`. The last part may have one that serves them all."""
    return {
        rows: tuple(step for name in names for step in _bucket(sections[name], rows))
        for rows in sorted({min(rows, most_rows) for name in names[:-1] for rows in sections[name]})
    }


def with_whole_step(program: Program) -> Program:
    """For a lone session that keeps its weights on its device."""
    whole = joined(program.sections, (BODY, HEAD, SAMPLE), WHOLE_STEP_ROWS)
    return replace(program, sections={**program.sections, WHOLE_STEP: whole})


def _bucket(buckets: Buckets, rows: int) -> tuple[ProgramStep, ...]:
    """A section's last bucket may be larger than any step, so another's last one can be under `rows`."""
    return buckets[min((most for most in buckets if most >= rows), default=max(buckets))]
