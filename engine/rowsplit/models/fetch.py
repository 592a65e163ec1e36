"""From what a user calls a model to the header of a file that is ready to load.

Invariant: a hub model that no architecture can run is refused by its header, before its weights are fetched.
"""

import os

from rowsplit.models.table import build_model
from rowsplit.weights.header import Header, read_header
from rowsplit.weights.resolve import resolve_model


def fetch_model(model: str | os.PathLike[str]) -> Header:
    return read_header(resolve_model(model, check=build_model))
