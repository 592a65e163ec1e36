"""The outside conformance models, by name, and their references. There are none without their folder."""

import os
from pathlib import Path

import numpy as np

from rowsplit.gguf.header import read_header

ROOT = os.environ.get("ROWSPLIT_CONFORMANCE")
FIRST, MORE = (
    {path.stem: path for path in sorted(Path(ROOT, folder).glob("*.gguf"))} if ROOT else {}
    for folder in ("models", "more/models")
)
PATHS = FIRST | MORE


def reference_of(name):
    """Its `tokens`, and their `logits`."""
    return np.load(PATHS[name].with_suffix(".npz"))


def tolerance_of(name):
    """Of a position's normalized mean squared error."""
    return 2e-3 if name.startswith("quant-") else 5e-4 if name in ("gemma4", "gpt-oss") else 1e-4


def check_logits(engine, name, batches=(None, 1)):
    """Gives those of each size of step. A near tie may send a few positions to other experts."""
    reference, tolerance = reference_of(name), tolerance_of(name)
    has_experts = any("_exps" in tensor for tensor in read_header(PATHS[name]).tensors)
    expected, most_far = reference["logits"].astype(float), 3 if has_experts or name == "qwen35" else 0
    found = [engine.logits(reference["tokens"].tolist(), batch=batch) for batch in batches]
    for batch, logits in zip(batches, found, strict=True):
        errors = ((logits - expected) ** 2).sum(axis=1) / (expected**2).sum(axis=1)
        assert np.percentile(errors, 90) <= tolerance, f"batch={batch}: {errors}"
        assert (errors > 5 * tolerance).sum() <= most_far, f"batch={batch}: {errors}"
    return np.array(found)
