"""From what a user calls a model to the header of a file that is ready to load.

Invariant: a hub model that no architecture can run is refused by its header, before its weights are fetched.
"""

import os
from contextlib import suppress
from difflib import SequenceMatcher

from rowsplit.errors import InputError
from rowsplit.gguf.header import Header, read_header
from rowsplit.hub.resolve import resolve_model
from rowsplit.hub.select import HEADS_FOLDER
from rowsplit.models.mtp import has_head, is_only_a_head, mismatch
from rowsplit.models.registry import build_model
from rowsplit.options import Options


def fetch_model(model: str | os.PathLike[str]) -> Header:
    return read_header(resolve_model(model, check=build_model))


def fetch_draft(model: Header, options: Options) -> Header | None:
    """The draft model or the head that the options name, or else a head that lies beside the model."""
    if options.draft_model is None:
        return head_beside(model, options)
    return read_header(
        resolve_model(options.draft_model, check=lambda found: is_only_a_head(found) or build_model(found))
    )


def head_beside(model: Header, options: Options) -> Header | None:
    """Of the heads' files that fit a model with no head in it, the one whose name is most alike."""
    if options.draft not in (None, "auto", "mtp") or has_head(model) or not model.stamps:
        return None
    patterns = "mtp-*.gguf", f"{HEADS_FOLDER}/*.gguf"
    paths = [path for pattern in patterns for path in sorted(model.path.parent.glob(pattern))]
    for path in sorted(paths, key=lambda path: -SequenceMatcher(None, path.name, model.path.name).ratio()):
        with suppress(InputError):
            if is_only_a_head(head := read_header(path)) and mismatch(model, head) is None:
                return head
    return None
