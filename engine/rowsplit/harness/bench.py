"""Times prefill and decode through the scheduler, on random token ids.

No run uses the prefix cache, the first run of each kind is a warm-up, and non-finite logits raise. The
workloads are llama-bench's: one prompt into an empty context; and `generate` steps of `streams` sequences
that have `depth` tokens each.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, cast

import numpy as np

from rowsplit.errors import InputError
from rowsplit.scheduler.loop import Scheduler
from rowsplit.scheduler.request import Event, Finished, Request, Token
from rowsplit.scheduler.sampling import Sampling, check_integer
from rowsplit.step import Limits, Runner, Span


@dataclass(frozen=True)
class BenchSpec:
    """What to time, in tokens."""

    prompt: int = 512
    """0 skips prefill."""
    generate: int = 128
    """0 skips decode."""
    depth: int = 0
    streams: int = 1
    repeats: int = 3
    feed: str = "model"
    """What a decode step is given: the token that the model chose, or a `random` one, as in llama-bench."""
    accept: float | None = None
    """The chance that each drafted token is accepted, whatever the model samples."""

    def __post_init__(self) -> None:
        for name, lowest in (("prompt", 0), ("generate", 0), ("depth", 0), ("streams", 1), ("repeats", 1)):
            check_integer(f"--{name}", getattr(self, name), lowest)
        if self.feed not in ("model", "random"):
            raise InputError(f"--feed is {self.feed!r:.40}; it takes model or random.")
        if self.accept is not None and not 0 <= self.accept <= 1:
            raise InputError(f"--accept is {self.accept!r:.40}; it takes a chance from 0 to 1.")
        if not self.prompt and not self.generate:
            raise InputError("With --prompt 0 and --generate 0 there is nothing to time; raise one of them.")

    @property
    def start_tokens(self) -> int:
        """Each stream's untimed prompt. Decode needs a token to start from, so it is never empty."""
        return max(self.depth, 1)

    @property
    def stream_tokens(self) -> int:
        return self.start_tokens + self.generate if self.generate else 0

    @property
    def context(self) -> int:
        return max(self.prompt, self.stream_tokens)

    def check_context(self, context: int) -> None:
        _check_size("a context of", self.context, context, "--context")

    def kv_tokens(self, page_tokens: int) -> int:
        """The KV pool that holds it with no preemption."""
        pages = max(-(-self.prompt // page_tokens), self.streams * -(-self.stream_tokens // page_tokens))
        return pages * page_tokens


@dataclass(frozen=True)
class Rate:
    """A speed, from several runs."""

    runs: tuple[float, ...]
    """Tokens per second of each timed run."""

    @property
    def median(self) -> float:
        return statistics.median(self.runs)

    @property
    def spread(self) -> float:
        """From the slowest run to the fastest, as a share of the median."""
        return (max(self.runs) - min(self.runs)) / self.median


@dataclass(frozen=True)
class BenchResult:
    """The speeds of the phases that were timed."""

    prefill: Rate | None
    decode: Rate | None
    """Over all streams."""
    expert_hit_rate: float | None = None
    """Of the experts that the timed decode steps needed, the share that was cached on the GPU."""
    tokens_per_step: float | None = None
    """With drafts, the tokens that a stream gained in each timed step of decode."""


class _RandomFeed:
    """A runner whose steps get random token ids. A model's own choices would reuse a few experts."""

    def __init__(self, runner: Runner, random: np.random.Generator) -> None:
        self._runner, self._random = runner, random
        # In a round the device feeds itself.
        self.limits = replace(runner.limits, rounds=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def forward(self, spans: Sequence[Span], **keywords: Any) -> Any:
        vocab = self._runner.limits.vocab
        fed = [replace(s, tokens=self._random.integers(vocab, size=len(s.tokens)).tolist()) for s in spans]
        return self._runner.forward(fed, **keywords)


def measure(
    runner: Runner,
    workload: BenchSpec,
    progress: Callable[[str], None] | None = None,
    expert_counts: Callable[[], tuple[int, int]] = lambda: (0, 0),
) -> BenchResult:
    """Time a workload on a runner that nothing else is using. The runner stays open.

    `expert_counts` gives the hits and the look-ups of the runner's expert cache so far.
    """
    _check_fits(workload, runner.limits)
    random = np.random.default_rng(0)

    def request(tokens: int) -> Request:
        prompt = random.integers(runner.limits.vocab, size=tokens).tolist()
        return Request(prompt, Sampling(temperature=0), max_tokens=1, reuse_prefix=False)

    def rate(name: str, run: Callable[[], float]) -> Rate:
        runs = []
        for index in range(workload.repeats + 1):
            if progress is not None:
                progress(f"{name}: run {index} of {workload.repeats}" if index else f"{name}: warming up")
            runs.append(run())
        return Rate(tuple(runs[1:]))

    counts: list[tuple[int, int]] = []
    accepted: list[int] = []
    if workload.feed == "random":
        runner = cast(Runner, _RandomFeed(runner, random))
    with closing(Scheduler(runner, synthetic_acceptance=workload.accept)) as scheduler:

        def prefill() -> float:
            return _prefill_rate(scheduler, request(workload.prompt))

        def decode() -> float:
            starts = [request(workload.start_tokens) for _ in range(workload.streams)]
            speed = _decode_rate(scheduler, starts, workload.generate)
            counts.append(expert_counts())
            accepted.append(scheduler.statistics().accepted_tokens)
            return speed

        result = BenchResult(
            rate("prefill", prefill) if workload.prompt else None,
            rate("decode", decode) if workload.generate else None,
        )
    # The first count is that after the warm-up.
    if accepted and runner.limits.draft_tokens:
        tokens = workload.repeats * workload.streams * workload.generate
        # A reply's last token is never drafted, so each step gives one token besides its accepted drafts.
        result = replace(result, tokens_per_step=tokens / (tokens - accepted[-1] + accepted[0]))
    hits, look_ups = np.subtract(counts[-1], counts[0]) if counts else (0, 0)
    return replace(result, expert_hit_rate=float(hits / look_ups) if look_ups else None)


def _check_size(what: str, needed: int, present: int, flag: str) -> None:
    if needed > present:
        raise InputError(f"This bench needs {what} {needed} tokens and has {present}; raise {flag}.")


def _check_fits(workload: BenchSpec, limits: Limits) -> None:
    workload.check_context(limits.context)
    pool_tokens = limits.pages * limits.page_tokens
    _check_size("a KV pool of", workload.kv_tokens(limits.page_tokens), pool_tokens, "--kv-tokens")
    windows = workload.streams * min(
        limits.pages_per_window, -(-workload.stream_tokens // limits.page_tokens)
    )
    if limits.window and windows > limits.window_pages:
        raise InputError(
            f"The sliding windows of {workload.streams} streams do not fit; "
            f"give --kv-tokens a value above the context of {limits.context}."
        )
    most_streams = min(limits.most_sequences, limits.step_tokens)
    if workload.generate and workload.streams > most_streams:
        raise InputError(f"A step holds {most_streams} streams, not {workload.streams}; lower --streams.")


def _prefill_rate(scheduler: Scheduler, request: Request) -> float:
    sequence = scheduler.prepare(request)
    start = time.perf_counter()
    list(scheduler.stream(sequence))
    return len(request.prompt) / (time.perf_counter() - start)


def _decode_rate(scheduler: Scheduler, starts: list[Request], steps: int) -> float:
    events: SimpleQueue[Event] = SimpleQueue()

    def wait_for_each(kind: type[Event]) -> None:
        left = len(starts)
        while left:
            event = events.get()
            if isinstance(event, Finished) and event.error is not None:
                raise event.error
            left -= isinstance(event, kind)

    # Held after their prompts, so that no stream decodes while another is still being filled.
    sequences = [scheduler.prepare(replace(start, max_tokens=steps + 1, hold=True)) for start in starts]
    for sequence in sequences:
        scheduler.submit(sequence, events.put)
    wait_for_each(Token)
    start = time.perf_counter()
    scheduler.resume(sequences)
    wait_for_each(Finished)
    return len(sequences) * steps / (time.perf_counter() - start)
