"""Gives each activation a buffer, reusing one whose value is dead. The layout serves every bucket."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from rowsplit.lower.exchanges import moved
from rowsplit.lower.fuse import SessionStep, Unit
from rowsplit.ops.common.launch_context import pitch
from rowsplit_partition.graph import Value


@dataclass
class Lifetime:
    """When an activation is first and last in use."""

    first: int
    last: int
    section: str
    lasting: bool = False
    """It outlives its section, or the host reads or writes it, so its buffer is never shared."""


@dataclass
class BufferLayout:
    """The buffer of each activation, and the size of each buffer."""

    buffer_of: dict[Value, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    transient: list[Value] = field(default_factory=list)
    """The values that live within one section, and so may have other buffers in each bucket."""


def lifetimes(
    sessions: Iterable[Iterable[SessionStep]], stacks: Mapping[Value, Value], *, by_fence: bool
) -> dict[Value, Lifetime]:
    """When each activation is in use by any of the sessions.

    Time is counted in steps; or, for memory that sessions share, in fences, since between two fences
    they run in no order.
    """
    found: dict[Value, Lifetime] = {}
    for steps in sessions:
        time = 0
        for step in steps:
            values = step.reads + step.writes if isinstance(step, Unit) else [moved(step, stacks)]
            for value in values:
                life = found.get(value) or found.setdefault(value, Lifetime(time, time, step.section))
                life.first = time if time < life.first else life.first
                life.last = time if time > life.last else life.last
                life.lasting |= life.section != step.section
            time += not by_fence or not isinstance(step, Unit)
    return found


def lay_out(
    found: Mapping[Value, Lifetime],
    rows: Mapping[Value, int],
    lasting: Collection[Value],
    stem: str,
    transient_rows: int | None = None,
) -> BufferLayout:
    """`transient_rows` limits the rows of transient values, where larger buckets keep them elsewhere."""
    layout = BufferLayout()
    busy_until: dict[str, float] = {}
    for value, life in sorted(found.items(), key=lambda item: item[1].first):
        own = life.lasting or value in lasting
        size = 4 * pitch(value) * (rows[value] if own else min(rows[value], transient_rows or rows[value]))
        free = (name for name, end in busy_until.items() if end < life.first and layout.sizes[name] == size)
        name = (None if own else next(free, None)) or f"{stem}{len(layout.sizes)}"
        layout.buffer_of[value], layout.sizes[name] = name, size
        if not own:
            busy_until[name] = life.last
            layout.transient.append(value)
    return layout
