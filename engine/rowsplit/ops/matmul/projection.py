"""A fused run of tasks as the matmul kernels take it (see part.cl)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from rowsplit.ops.common.site import Site, pitch, rectangle
from rowsplit.program import Argument
from rowsplit.weights.formats import TILE_ROWS, Format, decoder_defines, decoder_files
from rowsplit_partition.chunks import Range
from rowsplit_partition.graph import Kind
from rowsplit_partition.plan import Task

MOST_PARTS = 3


@dataclass(frozen=True)
class Part:
    weights: str
    format: Format
    rows: int
    all_rows: int
    """Of the whole matrix, over all sessions."""
    writer: Task
    bias: str | None = None

    @property
    def tiles(self) -> int:
        return -(-self.rows // TILE_ROWS)


@dataclass(frozen=True)
class Projection:
    site: Site
    x: str
    x_pitch: int
    columns: Range
    norm: Task | None
    parts: tuple[Part, ...]
    gated: bool
    residual: str | None
    label: str

    @classmethod
    def of(cls, site: Site, tasks: Sequence[Task]) -> Self:
        """The tasks are: perhaps a norm; matmuls, each perhaps with a bias; perhaps a glu or a residual."""
        norm = tasks[0] if tasks[0].node.op == "rms_norm" else None
        x = tasks[0].node.inputs[0]
        parts: list[Part] = []
        residual = None
        for task in tasks[1:] if norm else tasks:
            first, second = task.node.inputs
            if task.node.op == "matmul":
                rows, columns = rectangle(task, second, site.rank)
                all_rows = task.node.output.width
                parts.append(Part(site.buffer(task, second), second.source.format, len(rows), all_rows, task))
            elif task.node.op == "glu":
                parts = [replace(part, writer=task) for part in parts]
            elif first.kind is Kind.WEIGHT:
                parts[-1] = replace(parts[-1], writer=task, bias=site.buffer(task, first))
            else:
                parts[-1], residual = replace(parts[-1], writer=task), site.homes[first]
        gated = tasks[-1].node.op == "glu"
        label = "+".join(task.node.output.name for task in tasks if task.node.op == "matmul")
        return cls(site, site.homes[x], pitch(x), columns, norm, tuple(parts), gated, residual, label)

    @property
    def served(self) -> tuple[Part, ...]:
        """The parts that have work-groups of their own."""
        return self.parts[:1] if self.gated else self.parts

    @property
    def formats(self) -> list[Format]:
        return [part.format for part in self.parts]

    @property
    def staged_group_bytes(self) -> int:
        return 48 if self.parts[0].format.quantized else 128

    @property
    def norm_arguments(self) -> tuple[str | None, float]:
        if self.norm is None:
            return None, 0.0
        node = self.norm.node
        return self.site.buffer(self.norm, node.inputs[1]), float(node.attributes["epsilon"])

    def files(self, block: str) -> tuple[str, ...]:
        """The decoders over the given kind of block, and what all the matmul kernels share."""
        decoders = ("rowsplit/weights/blocks/format.cl", block, *decoder_files(self.formats))
        return (*decoders, "glu/gated.cl", "matmul/part.cl")

    def defines(self) -> dict[str, int | str]:
        names = [entry.name for entry in self.formats]
        names += names[:1] * (MOST_PARTS - len(names))
        defines = decoder_defines(self.formats, self.site.device.tile_unit_bytes)
        return {**defines, **{f"FORMAT_{n}": name for n, name in enumerate(names)}, "GATED": int(self.gated)}

    def share_out(self, groups: int) -> list[int]:
        """About `groups` work-groups in all, so that the slowest has as few bytes to read as can be."""
        parts = self.served
        limit = sum(p.tiles * p.format.file_bytes(256) for p in parts) / groups
        while True:
            counts = [-(-p.tiles // max(1, int(limit / p.format.file_bytes(256)))) for p in parts]
            if sum(counts) <= max(groups, len(parts)):
                return counts
            limit *= 1.02

    def arguments(self, groups: Sequence[int]) -> list[Argument]:
        """PARTS_ARGUMENTS, given the work-groups of each served part."""
        found: list[Argument] = []
        for part, count in zip(self.parts, [*groups, 0], strict=False):
            out, first, out_pitch = self.site.destination(part.writer)
            found += [part.weights, part.bias, out, first, part.rows, out_pitch, count]
        return [*found, *[None, None, None, 0, 0, 0, 0] * (MOST_PARTS - len(self.parts)), self.residual]
