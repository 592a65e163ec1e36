"""The graphs of published configurations give the logits that `transformers` gave."""

import numpy as np
import pytest

from family_references import CASES, COLUMNS, write_case


def errors(engine, tokens, expected, batch=None):
    logits = engine.logits(tokens, batch=batch)[:, :COLUMNS]
    return ((logits - expected) ** 2).sum(axis=1) / (expected**2).sum(axis=1)


@pytest.mark.parametrize("name", CASES)
def test_logits_agree(target, tmp_path, name):
    shape, tokens, expected = write_case(name, path := tmp_path / "model.gguf")
    # A CPU takes minutes to compile kernels for so many shapes, and the ops' cases check those.
    quick = target.device.startswith("cpu") and target.driver == "auto"
    options = {"driver": "reference"} if quick else {"devices": "@/2", "split": "row", "ratio": [3, 2]}
    with target.engine(path, context=max(len(expected), 128), step_tokens=64, **options) as engine:
        for batch in (None,) if quick else (None, 1):
            found = errors(engine, tokens, expected, batch)
            assert np.percentile(found, 90) <= 1e-4
            # A router can meet a near tie.
            assert (found > 5e-4).sum() <= (3 if shape.experts[0] else 0)
