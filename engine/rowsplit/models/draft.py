"""Pairs a model with what drafts for it: its head, or a model that means the same by each token id."""

from contextlib import suppress
from dataclasses import replace

from rowsplit.errors import InputError
from rowsplit.gguf.header import Header
from rowsplit.gguf.token_types import TokenType
from rowsplit.models.mtp import has_head, is_only_a_head, mismatch
from rowsplit.models.pooling import pooling_of
from rowsplit.models.registry import WITH_HEADS, Model, build_model
from rowsplit.options import Options

_MOST_PADDING = 512
"""The sizes of one family pad their vocabularies differently."""


def build_with_draft(header: Header, draft: Header | None, options: Options) -> Model:
    """`draft` is the file that the options name, or else a head that was found beside the model."""
    kv_type, context = options.kv_type, options.context
    model = build_model(header, kv_type, context)
    if options.draft in ("none", "ngram"):
        return model
    if draft is None or is_only_a_head(draft):
        return _with_head(model, header, draft or header, options)
    small = build_model(draft, kv_type, context)
    reason = _first_difference(header, draft)
    if abs(model.vocab - small.vocab) > _MOST_PADDING:
        reason = f"it has {small.vocab:,} tokens, and the model {model.vocab:,}"
    if reason is not None:
        raise InputError(
            f"The vocabulary of the draft model {draft.path.name} does not match: {reason}; "
            "use a smaller model of the same family, or --draft ngram."
        )
    return replace(model, draft=small)


def _with_head(model: Model, header: Header, head: Header, options: Options) -> Model:
    if options.draft in (None, "auto"):
        # A head only makes a model faster, so no fault of its own may keep the model from running.
        with suppress(InputError):
            if has_head(head) and not pooling_of(header):
                return replace(build_model(header, options.kv_type, options.context, head), fallback=model)
        return model
    if header.architecture not in WITH_HEADS:
        raise InputError(
            f"rowsplit runs no multi-token prediction head for the architecture {header.architecture}; "
            "name a smaller model of the same family with --draft, or give --draft ngram."
        )
    if not has_head(head):
        raise InputError(
            f"{header.path.name} has no multi-token prediction head, and no mtp-*.gguf beside it fits; "
            "name the head's file, as in --draft org/repo:mtp-FILE.gguf, or give --draft ngram."
        )
    if reason := mismatch(header, head):
        raise InputError(f"The head {head.path.name} does not fit: {reason}; use the model's own.")
    return build_model(header, options.kv_type, options.context, head)


def _first_difference(header: Header, draft: Header) -> str | None:
    """Control tokens may differ, as releases rename their spare ones. That can only cost a draft."""
    ours, theirs = (each.metadata.get("tokenizer.ggml.tokens", ()) for each in (header, draft))
    if ours == theirs:
        return None
    types = header.metadata.get("tokenizer.ggml.token_type", ())
    for token, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own != other and (token >= len(types) or types[token] in (TokenType.NORMAL, TokenType.BYTE)):
            return f"its token {token} is {other!r:.40}, and the model's is {own!r:.40}"
    return None
