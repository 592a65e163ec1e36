"""The rates at which RoPE turns, with the scalings that stretch a model's context."""

import math

import numpy as np

from rowsplit.models.checkpoint import Checkpoint
from rowsplit.ops.common.builder import Vector, vector
from rowsplit.ops.rope import Rotation
from rowsplit_partition.graph import Axis


def rotation(file: Checkpoint, head_dim: int, *, halved: bool) -> Rotation:
    width = file.count("rope.dimension_count", head_dim)
    if width > head_dim or width % 2 or head_dim % 2:
        raise file.refuse(f"rotates {width} of {head_dim} dimensions, which RoPE cannot; convert it again")
    base = file.number("rope.freq_base", 10000.0)
    if base <= 1:
        raise file.refuse(f"has a RoPE base of {base}, which must be above 1; convert it again")
    rates = base ** (-np.arange(0, width, 2) / width)
    magnitude = file.number("rope.scaling.attn_factor", 1.0)

    factor = file.number("rope.scaling.factor", file.get("rope.scale_linear", 1.0)) or 1.0
    scaling = file.get("rope.scaling.type", "linear")
    if scaling == "linear":
        rates /= factor
    elif scaling == "yarn":
        stretched = _yarn_ramp(file, width, base)
        rates *= 1 - stretched + stretched / factor
        magnitude *= file.number("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1.0)))
    elif scaling != "none":
        raise file.refuse(f"asks for RoPE scaling of the type {scaling!r}; rowsplit has linear and yarn")
    if file.get("rope.scaling.yarn_log_multiplier"):
        raise file.refuse(
            "sets rope.scaling.yarn_log_multiplier, which rowsplit would ignore; use another model"
        )

    pair = Axis("pair", width // 2)
    turns = vector(f"rope_turns.{width}", (pair,), Vector(literal=tuple((rates / math.tau).tolist())))
    return Rotation(turns, halved, file.optional_vector("rope_freqs.weight", pair), magnitude)


def _yarn_ramp(file: Checkpoint, width: int, base: float) -> np.typing.NDArray[np.float64]:
    """How far each pair is stretched: not at all if it turns often within the trained context, else fully."""
    trained = file.count("rope.scaling.original_context_length", file.count("context_length"))

    def pair_turning(times: float) -> float:
        return width * math.log(trained / (times * math.tau)) / (2 * math.log(base))

    first = max(math.floor(pair_turning(file.number("rope.scaling.yarn_beta_fast", 32.0) or 32.0)), 0)
    last = min(math.ceil(pair_turning(file.number("rope.scaling.yarn_beta_slow", 1.0) or 1.0)), width - 1)
    return np.clip((np.arange(width // 2) - first) / max(last - first, 1e-3), 0.0, 1.0)
