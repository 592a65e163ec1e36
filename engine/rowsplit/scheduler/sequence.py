"""One request's progress. Once it is submitted, only the scheduler's thread touches it.

`tokens` holds only tokens that have been read, and never changes behind its end. Everything else can be
thrown away and computed again from it, which is all that preemption and recovery do.
"""

import time
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rowsplit.errors import PromptTooLongError
from rowsplit.scheduler.kv_cache import PageTable
from rowsplit.scheduler.request import (
    Finished,
    Listener,
    LogitsRequest,
    Reason,
    Request,
    check_prompt_length,
    checked_token_ids,
)
from rowsplit.scheduler.sampling import Sampler
from rowsplit.step import Limits, SampleParams


def capacity(limits: Limits) -> int:
    """The most tokens of one sequence that can have KV."""
    return min(limits.context, limits.pages * limits.page_tokens)


class SequenceState:
    """A request's tokens so far, its KV pages, and how much of it the queued steps cover."""

    listener: Listener

    def __init__(self, request: Request | LogitsRequest, limits: Limits) -> None:
        self.tokens = checked_token_ids(request.prompt, limits.vocab)
        self.prompt_tokens = len(self.tokens)
        check_prompt_length(self.prompt_tokens, limits.context)
        if self.prompt_tokens > capacity(limits):
            raise PromptTooLongError(
                f"The prompt has {self.prompt_tokens} tokens and the KV pool holds {capacity(limits)}; "
                "shorten the prompt or raise kv_tokens."
            )

        self.logits_only = isinstance(request, LogitsRequest)
        """Whether its listener gets rows as they are, and no tokens."""
        self.batch, self.reads_hidden = None, False
        self.wanted_rows = range(0)
        """The prompt's positions whose rows the listener has yet to get."""
        if isinstance(request, LogitsRequest):
            self.batch, self.reads_hidden = request.batch, request.hidden
            self.wanted_rows = range(request.first, self.prompt_tokens)
            request = Request(request.prompt, max_tokens=0, reuse_prefix=False)
        elif request.score_from is not None:
            self.wanted_rows = range(max(request.score_from, 1) - 1, self.prompt_tokens - 1)
            request = replace(request, logprobs=request.logprobs or 0, reuse_prefix=False)
        self.request = request
        checked_token_ids(list(request.sampling.logit_bias), limits.vocab)
        self.needs_history = request.sampling.needs_history or request.constraint is not None
        self.reads_logits = (self.logits_only and not self.reads_hidden) or request.logprobs is not None
        self._vocab = limits.vocab
        self.held = request.hold
        self._sampler = Sampler(request.sampling, self.prompt_tokens)

        self.end = 0
        """The length at which `tokens` is complete."""
        self.fit(limits)

        self.table: PageTable | None = None
        self.queued = 0
        """Positions whose KV is cached, or written by the steps queued so far. Drafts count once accepted."""
        self.unread = 0
        """Queued steps that hold a token or logits for it."""
        self.retries = 0
        """Device failures while it was in flight. Some tokens of progress reset the count."""
        self.retried_at = 0
        """Its `progress` at the latest of those failures."""
        self.done = False
        self.overtaken = 0
        """How many later sequences have been admitted while it waited for pages."""

        self.drafted_tokens = self.accepted_tokens = 0
        self.cached_tokens: int | None = None
        self._submitted_at = 0.0
        self._first_token_at: float | None = None
        self._last_token_at = 0.0

    def start(self, listener: Listener) -> None:
        self.listener = listener
        self._submitted_at = time.perf_counter()

    def fit(self, limits: Limits) -> None:
        # The last token is sampled but never fed, so it needs no KV.
        self.end = capacity(limits) + 1
        if self.request.max_tokens is not None:
            self.end = min(self.end, self.prompt_tokens + self.request.max_tokens)

    @property
    def generated_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def progress(self) -> int:
        return self.wanted_rows.start + self.generated_tokens

    @property
    def backlog(self) -> int:
        """Its tokens that no step has been queued for; below zero when steps are ahead of the host."""
        return len(self.tokens) - self.queued

    @property
    def samples_blind(self) -> bool:
        """Whether all its further tokens can be sampled with no word from the host: no penalty, no mask."""
        return not self.needs_history and self.generated_tokens >= self.request.min_tokens

    def round_params(self) -> SampleParams:
        return self._sampler.round_params()

    def draft_params(self, position: int) -> SampleParams:
        return self._sampler.unedited_params(position)

    def sample_params(self, position: int) -> SampleParams:
        constraint = self.request.constraint
        allowed = None if constraint is None else constraint.allowed()
        if position < self.prompt_tokens + self.request.min_tokens:
            going_on = self._all_but_stop_tokens if allowed is None else allowed & self._all_but_stop_tokens
            allowed = going_on if going_on.any() else allowed
        return self._sampler.sample_params(position, self.tokens, allowed)

    @cached_property
    def _all_but_stop_tokens(self) -> NDArray[np.uint32]:
        bits = np.arange(-(-self._vocab // 32) * 32) < self._vocab
        bits[[token for token in self.request.stop_tokens if token < self._vocab]] = False
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def append(self, token: int, now: float) -> Reason | None:
        """Add a token that has been read, and say why the reply ends there, if it does."""
        self.tokens.append(token)
        if self._first_token_at is None:
            self._first_token_at = now
        self._last_token_at = now
        if token in self.request.stop_tokens:
            return "stop"
        if self.request.constraint is not None:
            self.request.constraint.accept(token)
        if len(self.tokens) < self.end:
            return None
        return "length" if self.generated_tokens == self.request.max_tokens else "context"

    def summary(self, reason: Reason, error: Exception | None = None) -> Finished:
        first = self._first_token_at
        return Finished(
            reason,
            self.prompt_tokens,
            self.cached_tokens or 0,
            self.generated_tokens,
            None if first is None else first - self._submitted_at,
            0.0 if first is None else self._last_token_at - first,
            error,
            self.drafted_tokens,
            self.accepted_tokens,
        )
