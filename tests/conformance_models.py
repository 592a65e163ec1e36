"""The outside conformance models, by name, and their references. There are none without their folder."""

import os
from pathlib import Path

import numpy as np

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
