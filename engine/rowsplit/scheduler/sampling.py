"""Sampling parameters, and the `SampleParams` that they ask of the device for each token.

A sample depends on the parameters, the seed and the sequence's own tokens, and on nothing else. So a replay,
or another mix of requests in the batch, samples the same tokens from the same logits.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rowsplit.errors import InputError
from rowsplit.step import Edits, SampleParams

_MODEL_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}
_MASK_64 = 2**64 - 1
_LARGEST = 1e6
"""Bounds what is applied to logits, far beyond any use, so that float32 cannot overflow on the device."""


def check_integer(name: str, value: object, lowest: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        bound = f" of {lowest} or more" if math.isfinite(lowest) else ""
        raise InputError(f"{name} must be a whole number{bound}, not {value!r}.")


def _check_number(name: str, value: object, lowest: float, highest: float = _LARGEST) -> None:
    number = cast(float, value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not lowest <= number <= highest:
        raise InputError(f"{name} must be a number from {lowest:g} to {highest:g}, not {value!r}.")


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters, checked."""

    temperature: float = 0.8
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 0.95
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of the last `repeat_last_n` tokens."""
    repeat_last_n: int = 64
    """Reaches back into the prompt; -1 is the whole sequence."""
    presence_penalty: float = 0.0
    """Taken from the logit of each token that is in the reply so far."""
    frequency_penalty: float = 0.0
    """The same, once for each time that it is there."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these token ids; -inf bans one."""
    seed: int | None = None
    """None takes a new seed for each request."""

    def __post_init__(self) -> None:
        _check_number("temperature", self.temperature, 0)
        check_integer("top_k", self.top_k, 0)
        _check_number("top_p", self.top_p, 0, 1)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("repeat_penalty", self.repeat_penalty, 1 / _LARGEST)
        check_integer("repeat_last_n", self.repeat_last_n, -1)
        _check_number("presence_penalty", self.presence_penalty, -_LARGEST)
        _check_number("frequency_penalty", self.frequency_penalty, -_LARGEST)
        if self.seed is not None:
            check_integer("seed", self.seed)
        if not isinstance(self.logit_bias, Mapping):
            raise InputError(f"logit_bias must map token ids to numbers, not be {self.logit_bias!r}.")
        for token, bias in self.logit_bias.items():
            check_integer("A token id in logit_bias", token, 0)
            if bias != -math.inf:
                _check_number(f"logit_bias[{token}]", bias, -_LARGEST)
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))

    @classmethod
    def of_model(cls, metadata: Mapping[str, Any]) -> "Sampling":
        """The defaults that a GGUF states. One out of range is passed over, so that the model still runs."""
        sampling = cls()
        for name, key in _MODEL_KEYS.items():
            with suppress(InputError):
                sampling = sampling.updated(**{name: metadata.get(key)})
        return sampling

    def updated(self, **changes: Any) -> "Sampling":
        """A copy with these parameters changed. None leaves one as it is."""
        names = [item.name for item in fields(self)]
        for name in changes:
            if name not in names:
                raise InputError(f"There is no sampling parameter {name!r}; choose from {', '.join(names)}.")
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    @property
    def needs_history(self) -> bool:
        repeats = self.repeat_penalty != 1 and self.repeat_last_n != 0
        return repeats or self.presence_penalty != 0 or self.frequency_penalty != 0


def _scramble(bits: int) -> int:
    """The SplitMix64 finalizer: near inputs give unrelated outputs."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK_64
    return bits ^ bits >> 31


def noise_at(seed: int, position: int) -> int:
    """For the token at a position. In a round the device makes the same (ops/common/round_table.cl)."""
    return _scramble((seed + (position + 1) * 0x9E3779B97F4A7C15) & _MASK_64)


class _TokenCounts:
    """How often each distinct token is in the repeat window and in the reply, updated a token at a time."""

    def __init__(self, sampling: Sampling, prompt_tokens: int) -> None:
        self._sampling = sampling
        self._prompt_tokens = prompt_tokens
        self._window = sampling.repeat_last_n if sampling.repeat_penalty != 1 else 0
        self._counted = 0 if self._window < 0 else max(0, prompt_tokens - self._window)
        self._window_start = self._counted
        self._columns: dict[int, int] = {}
        self._table = np.zeros((3, 64), np.int32)
        """A column for each token seen: its id, its count in the window, its count in the reply."""
        for token in sampling.logit_bias:
            self._column(token)
        self._bias = np.array(list(sampling.logit_bias.values()), np.float32)

    def _column(self, token: int) -> int:
        column = self._columns.setdefault(token, len(self._columns))
        if column == self._table.shape[1]:
            self._table = np.hstack([self._table, np.zeros_like(self._table)])
        self._table[0, column] = token
        return column

    def _count(self, tokens: Sequence[int]) -> None:
        for position in range(self._counted, len(tokens)):
            column = self._column(tokens[position])
            self._table[1, column] += 1
            if position >= self._prompt_tokens:
                self._table[2, column] += 1
        self._counted = len(tokens)
        while 0 <= self._window < len(tokens) - self._window_start:
            self._table[1, self._columns[tokens[self._window_start]]] -= 1
            self._window_start += 1

    def edits(self, tokens: Sequence[int]) -> Edits | None:
        self._count(tokens)
        sampling = self._sampling
        ids, in_window, in_reply = self._table[:, : len(self._columns)]
        bias = -sampling.frequency_penalty * in_reply - sampling.presence_penalty * (in_reply > 0)
        bias = bias.astype(np.float32)
        bias[: len(self._bias)] += self._bias
        changed = np.flatnonzero((in_window > 0) | (bias != 0))
        if not len(changed):
            return None
        penalty = np.where(in_window[changed] > 0, np.float32(sampling.repeat_penalty), np.float32(1))
        return Edits(ids[changed], penalty, bias[changed])


class Sampler:
    """Makes the `SampleParams` for each token of one sequence."""

    def __init__(self, sampling: Sampling, prompt_tokens: int) -> None:
        seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        self._stream = _scramble(seed & _MASK_64)
        # Plain Python numbers, not NumPy's. A top-p of 0 means the best token alone.
        self._settings = (
            float(sampling.temperature),
            min(int(sampling.top_k), 2**31 - 1) if sampling.top_p else 1,
            float(sampling.top_p) or 1.0,
            float(sampling.min_p),
        )
        self._counts = _TokenCounts(sampling, prompt_tokens) if sampling.needs_history else None
        self._bias = None
        if sampling.logit_bias:
            ids = np.array(list(sampling.logit_bias), np.int32)
            bias = np.array(list(sampling.logit_bias.values()), np.float32)
            self._bias = Edits(ids, np.ones_like(bias), bias)

    def sample_params(
        self, position: int, tokens: Sequence[int], allowed: NDArray[np.uint32] | None = None
    ) -> SampleParams:
        """For the token at `position`. Under penalties, `tokens` must be all the ones before it."""
        edits = self._counts.edits(tokens) if self._counts else self._bias
        return SampleParams(*self._settings, noise_at(self._stream, position), edits, allowed)

    def unedited_params(self, position: int) -> SampleParams:
        """The same with no penalty, bias or mask."""
        return SampleParams(*self._settings, noise_at(self._stream, position))

    def round_params(self) -> SampleParams:
        """For every position, where there are no penalties. Its noise is the seed for `noise_at`."""
        return SampleParams(*self._settings, self._stream, self._bias)
