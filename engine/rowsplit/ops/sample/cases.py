"""Cases for sample. The reference makes the same noise, so the very same tokens must come out."""

from dataclasses import replace

import numpy as np

from rowsplit.ops.common.case import EXACT, Case, CaseBuilder, CaseStep
from rowsplit.ops.sample import sample, sampled_tokens
from rowsplit.step import Edits, SampleParams
from rowsplit_partition.graph import Axis, Value

_VOCAB = 5003


def _sample(
    builder: CaseBuilder, vocab: int = _VOCAB, flaws: tuple[float, ...] = (), suppressed: range = range(0)
) -> tuple[Value, ...]:
    logits = builder.input(Axis("vocab", vocab))

    def make(random: np.random.Generator, rows: int) -> np.typing.NDArray[np.float64]:
        values = random.normal(0, 2.5, (rows, vocab))
        values[range(len(flaws)), random.integers(vocab, size=len(flaws))] = flaws
        return values

    builder.inputs[logits] = make
    return (sample(builder, logits, sampled_tokens(), suppressed),)


def _steps(*sample_params: SampleParams, rows: int = 24) -> list[CaseStep]:
    return [
        CaseStep((), [replace(draw, noise=0x9E3779B97F4A7C15 * row % 2**64) for row in range(rows)])
        for draw in sample_params
    ]


_EDITED = np.arange(0, _VOCAB, 2, dtype=np.int32)
_EDITS = Edits(
    _EDITED, np.full(len(_EDITED), 1.5, np.float32), np.where(_EDITED % 3, 2, -np.inf).astype(np.float32)
)
_SOME, _NONE = (np.full(-(-_VOCAB // 32), bits, np.uint32) for bits in (0x8000_0101, 0))
_FILTERS = (
    *(
        SampleParams(),
        SampleParams(1.0),
        SampleParams(1e-30),
        SampleParams(0.7, top_k=5),
        SampleParams(3.0, top_k=1),
        SampleParams(0.8, top_p=0.95),
    ),
    *(
        SampleParams(1.0, top_p=0.0),
        SampleParams(2.0, top_k=40, top_p=0.5),
        SampleParams(1.5, min_p=0.2),
        SampleParams(1.0, min_p=1.0),
    ),
)
_CHANGES = (
    SampleParams(edits=_EDITS),
    SampleParams(1.0, allowed=_SOME),
    SampleParams(1.0, 9, edits=_EDITS, allowed=_SOME),
    SampleParams(allowed=_NONE),
)
_WIDE = 4 * _VOCAB
_WIDE_EDITS, _WIDE_MASK = replace(_EDITS, tokens=4 * _EDITED), np.resize(_SOME, -(-_WIDE // 32))
_FLAWS = np.nan, np.inf, -np.inf

CASES = (
    Case(
        "sample",
        "suppressed tokens",
        lambda builder: _sample(builder, suppressed=range(1, _VOCAB, 2)),
        _steps(SampleParams(), SampleParams(temperature=1.0)),
        EXACT,
    ),
    Case("sample", "each filter", _sample, [*_steps(*_FILTERS), *_steps(SampleParams(), rows=1)], EXACT),
    Case("sample", "another row's logits", _sample, _steps(SampleParams(1.0, logits_row=2)), EXACT),
    Case("sample", "edits and masks", _sample, _steps(*_CHANGES), EXACT),
    Case(
        "sample",
        "a row in several parts",
        lambda builder: _sample(builder, _WIDE, suppressed=range(1, _WIDE, 7)),
        _steps(
            SampleParams(), _FILTERS[5], SampleParams(1.0, 9, edits=_WIDE_EDITS, allowed=_WIDE_MASK), rows=5
        ),
        EXACT,
    ),
    Case(
        "sample",
        "non-finite logits",
        lambda b: _sample(b, flaws=_FLAWS),
        _steps(SampleParams(), SampleParams(1.0)),
        EXACT,
    ),
    Case(
        "sample",
        "greedy of 128256",
        lambda b: _sample(b, 128256),
        _steps(SampleParams(), rows=1),
        EXACT,
        large=True,
    ),
    Case(
        "sample",
        "top-p of 128256",
        lambda b: _sample(b, 128256),
        _steps(_FILTERS[5], rows=1),
        EXACT,
        large=True,
    ),
)
