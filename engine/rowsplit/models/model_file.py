"""A header as a model reads it: checked hyperparameters, and tensors that must all be used as shaped."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from rowsplit.errors import InputError
from rowsplit.gguf.header import Header, TensorInfo
from rowsplit.ops.common.builder import Vector, matrix, size_of, vector
from rowsplit.quant.formats import FORMATS
from rowsplit_partition.graph import Axis, Value

LARGEST_COUNT = 1 << 24

_NEUTRAL_VALUES: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    **dict.fromkeys(("attention.output_scale", "attention.value_scale", "rope.scaling.alpha"), (0, 1)),
    **dict.fromkeys(
        ("attn_logit_softcapping", "router_logit_softcapping", "final_logit_sigmoid_capping"), (0,)
    ),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.sliding_window"), (0,)),
    **dict.fromkeys(("swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp"), (0,)),
    **dict.fromkeys(
        ("classifier_free_guidance", "realtime_delay_tokens", "attention.shared_kv_layers"), (0,)
    ),
    **dict.fromkeys(("attention.rope_pattern", "rope.scaling.yarn_ext_factor", "num_loops"), (1,)),
    **dict.fromkeys(("hidden_activation", "decision.type"), ()),
}
"""Keys that change a model's answers, each with the values at which it does nothing. A file is refused
if it gives one of them another value, and its architecture did not read the key."""


class ModelFile:
    """Reads a header's keys and tensors, and refuses those that are missing, damaged or left over."""

    def __init__(self, header: Header, asked_context: int | None = None) -> None:
        self.header, self.asked_context = header, asked_context
        self._unused = dict.fromkeys(header.tensors)
        self._read_keys: set[str] = set()
        self._factors: set[str] = set()

    def refuse(self, reason: str) -> InputError:
        return InputError(f"{self.header.path} {reason}.")

    def get(self, key: str, default: Any = None, layer: int | None = None) -> Any:
        """A hyperparameter of this architecture. One that is stored per layer needs the `layer`."""
        self._read_keys.add(key)
        value = self.header.metadata.get(f"{self.header.architecture}.{key}", default)
        if isinstance(value, np.ndarray) and layer is not None and layer < len(value):
            return value[layer].item()
        return value

    def count(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        value = self.get(key, default, layer)
        if not isinstance(value, int) or not 0 < value <= LARGEST_COUNT:
            raise self._bad(key, value, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None, layer: int | None = None) -> float:
        value = self.get(key, default, layer)
        if not isinstance(value, int | float) or not 0 <= value < float("inf"):
            raise self._bad(key, value, "a number of zero or more")
        return float(value)

    def integers(self, key: str, count: int) -> tuple[int, ...]:
        """The first so many of a list."""
        value = self.get(key)
        if (
            not isinstance(value, np.ndarray)
            or value.dtype.kind not in "iu"
            or len(value) < count
            or (value < 0).any()
        ):
            raise self._bad(key, value, f"a list of {count} whole numbers")
        return tuple(value[:count].tolist())

    def flag(self, key: str, default: bool, layer: int) -> bool:
        value = self.get(key, default, layer)
        if not isinstance(value, int):
            raise self._bad(key, value, "true or false for each layer")
        return bool(value)

    def prediction_layers(self, stored: int) -> int:
        """How many of the last of the `stored` layers predict further tokens, and not the next one."""
        count = int(self.number("nextn_predict_layers", 0))
        # DeepSeek V4's files may have this key though such a layer is neither stored nor counted.
        if self.header.architecture == "deepseek4":
            return count if self.has(f"blk.{stored - count}.nextn.eh_proj.weight") else 0
        return count

    def suppressed_tokens(self, vocab: int) -> list[int]:
        """The tokens that the publisher says must never be sampled, such as those that stand for audio."""
        ids = self.header.metadata.get("tokenizer.ggml.suppress_tokens", np.zeros(0, int))
        if not isinstance(ids, np.ndarray) or ids.dtype.kind not in "iu":
            raise self.refuse(
                "is damaged: tokenizer.ggml.suppress_tokens is no list of ids; convert it again"
            )
        return sorted({token for token in ids.tolist() if 0 <= token < vocab})

    def has(self, name: str) -> bool:
        return name in self.header.tensors

    def rows(self, name: str) -> int:
        return self._tensor(name).shape[0]

    def matrix(self, name: str, rows: tuple[Axis, ...], columns: tuple[Axis, ...]) -> Value:
        return self.scaled(matrix(self.shaped(name, (size_of(rows), size_of(columns))), rows, columns))

    def matrices(
        self, name: str, parts: Sequence[tuple[Axis, ...]], columns: tuple[Axis, ...]
    ) -> list[Value]:
        """Those that lie one after the other in a tensor, given the rows of each."""
        *firsts, rows = accumulate(map(size_of, parts), initial=0)
        tensor = self.shaped(name, (rows, size_of(columns)))
        pairs = zip(parts, firsts, strict=True)
        return [self.scaled(matrix(tensor, part, columns, first)) for part, first in pairs]

    def scaled(self, weight: Value) -> Value:
        """A matrix or a stack of them, with the factors that an NVFP4 file keeps beside it."""
        source, stem = weight.source, weight.name.removesuffix("weight")
        if source.tensor.type_name != "NVFP4":
            return weight
        self._unused.pop(f"{stem}input_scale", None)  # It is for engines that round activations to 4 bits.
        scales = self.factors(f"{stem}scale", weight.axes[0].size if source.stack_rows else 1)
        return replace(weight, source=replace(source, scales=scales))

    def factors(self, name: str, count: int) -> TensorInfo | None:
        """Floats that scale another tensor as it is read, unless there are none or the model applies them."""
        if name not in self._unused and name not in self._factors:
            return None
        tensor = self.shaped(name, (count,))
        if tensor.type_name != "F32":
            raise self.refuse(f"stores {name} as {tensor.type_name}, and not as F32; convert it again")
        self._factors.add(name)
        return tensor

    def vectors(self, name: str, parts: Sequence[tuple[Axis, ...]], *columns: Axis) -> list[Value]:
        """As `matrices`, for a tensor that is small enough to be held whole."""
        *firsts, rows = accumulate(map(size_of, parts), initial=0)
        tensor = self.shaped(name, (rows, size_of(columns)))
        offsets = [tensor.offset_bytes + first * tensor.size_bytes // rows for first in firsts]
        return [
            vector(f"{name}@{first}", (*part, *columns), Vector(replace(tensor, offset_bytes=offset)))
            for part, first, offset in zip(parts, firsts, offsets, strict=True)
        ]

    def vector(self, name: str, *axes: Axis) -> Value:
        tensor = self.shaped(name, (size_of(axes),))
        return vector(tensor.name, axes, Vector(tensor))

    def optional_vector(self, name: str, *axes: Axis) -> Value | None:
        return self.vector(name, *axes) if self.has(name) else None

    def flat_vector(self, name: str, *shape: int, other_type: str = "") -> Value:
        """A small tensor of this shape, or of one row, as a vector with one axis."""
        is_flat = len(self._tensor(name, other_type).shape) == 1
        tensor = self.shaped(name, (prod(shape),) if is_flat else shape, other_type)
        return vector(name, (Axis("flat", prod(shape)),), Vector(tensor))

    def shaped(self, name: str, shape: tuple[int, ...], other_type: str = "") -> TensorInfo:
        """`other_type` is one that the tensor may have, though no matrix may."""
        tensor = self._tensor(name, other_type)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise self.refuse(
                f"has {name} with the shape {list(tensor.shape)} where its hyperparameters say "
                f"{list(shape)}; convert or download it again"
            )
        return tensor

    def skip(self, prefix: str) -> None:
        """Say that the tensors whose names begin so are not needed."""
        self._unused = {name: None for name in self._unused if not name.startswith(prefix)}

    def check_all_used(self) -> None:
        ignored = [f"has the tensor {name}" for name in self._unused]
        for key, neutral in _NEUTRAL_VALUES.items():
            if key not in self._read_keys and not all(
                v in neutral for v in np.ravel(self.get(key, ())).tolist()
            ):
                ignored.append(f"sets {key}")
        # Such weights are stored rotated, and need their inputs rotated too.
        ignored += ["sets prism.hadamard"] * ("prism.hadamard.version" in self.header.metadata)
        if ignored:
            raise self.refuse(
                f"{ignored[0]}, which rowsplit's {self.header.architecture} "
                "would ignore and so answer wrongly; use a model without it"
            )

    def _bad(self, key: str, value: object, wanted: str) -> InputError:
        found = "is missing" if value is None else f"is {value!r:.40} and must be {wanted}"
        return self.refuse(
            f"is damaged: {self.header.architecture}.{key} {found}; convert or download it again"
        )

    def _tensor(self, name: str, other_type: str = "") -> TensorInfo:
        tensor = self.header.tensors.get(name)
        if tensor is None:
            raise self.refuse(f"lacks the tensor {name}; convert or download it again")
        if tensor.type_name not in FORMATS and tensor.type_name != other_type:
            raise self.refuse(
                f"stores {name} as {tensor.type_name}, which rowsplit cannot run; "
                f"use a file whose types are among {', '.join(FORMATS)}"
            )
        self._unused.pop(name, None)
        return tensor
