"""What the scheduler asks of a loaded model: steps over one flat token axis, and sampling from their logits.

Steps run in the order they were submitted, and submitting never blocks.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

NON_FINITE = -1
"""The token sampled from a row that holds a NaN or +inf, or in which no token is allowed."""

_LEAST_SNAPSHOTS = 3
_LEAST_STATES_WITH_HEAD = 8
"""A round keeps the state after each token that it checks."""
_LEAST_WINDOW_PAGES = 256


KvKind = Literal["pages", "windows", "states"]
"""The three pools: of KV pages, of the pages of sliding windows, and of recurrent states."""


HeadKind = Literal["layer", "assistant"]
"""A head has KV of its own, to which its drafts add; or it attends to the model's, from a fixed position."""


class HostSlotCounts(NamedTuple):
    """How many slots of each pool the prompt cache has in host memory."""

    pages: int = 0
    windows: int = 0
    states: int = 0


def sampled(row: int) -> int:
    """A stand-in token id for whatever the latest `sample` chose for `row`, read yet or not."""
    return -1 - row


@dataclass(frozen=True)
class Limits:
    """The sizes that a model was loaded with, which every step must keep within."""

    vocab: int
    context: int
    """The longest sequence."""
    page_tokens: int
    pages: int
    """Pages in the KV pool that all sequences share."""
    step_tokens: int
    """The most tokens in one step."""
    step_outputs: int
    """The most rows of logits, and the most spans, in one step."""
    window: int = 0
    """How many of the latest tokens the layers with a sliding window see; 0 if there are no such layers."""
    window_pages: int = 0
    """Pages in those layers' own pool: at least enough for one sequence."""
    states: int = 0
    """Slots for recurrent state, more than there can be sequences; 0 if no layer has any."""
    stages: int = 1
    """The layer groups that a step passes through, each of which can work on a different step."""
    deterministic: bool = False
    """Whether a token's arithmetic must be the same in steps of every size."""
    attention_limit: int = 0
    """The most pairs of a token and a key in one span, for a desktop's watchdog; 0 for no limit."""
    decode_batches: int = 1
    """Streams are shared among this many batches, so that the layer groups work at the same time."""
    prompt_chunk: int = 0
    """If not 0, more tokens of prompts in a step would gain nothing, and only keep a newcomer waiting."""
    streams: int = 0
    """The most sequences that run together, if that is less than `step_outputs`."""
    draft_tokens: int = 0
    """The most tokens that are drafted for a sequence in one step."""
    fixed_drafts: bool = False
    """Whether to draft that many wherever possible, whatever it costs."""
    head: HeadKind | None = None
    """The model's multi-token prediction head, if one is loaded."""
    is_draft: bool = False
    """Whether these are the limits of a draft model."""
    rounds: bool = False
    """Whether the runner has `run_round`."""
    prompt_cache: HostSlotCounts = HostSlotCounts()  # noqa: RUF009 (it is a tuple)

    @property
    def most_sequences(self) -> int:
        return self.streams or self.step_outputs

    @property
    def pages_per_window(self) -> int:
        """The pages that one window can touch, since both of its ends may lie inside a page."""
        return -(-(self.window - 1) // self.page_tokens) + 2

    def with_state(self, window: int, *, recurrent: bool) -> "Limits":
        """These limits for a model that has such layers."""
        sequences = min(self.most_sequences, self.pages)
        states = sequences + max(_LEAST_SNAPSHOTS, sequences // 4) if recurrent else 0
        if recurrent and self.head:
            states = max(states, _LEAST_STATES_WITH_HEAD)
        limits = replace(self, window=window, states=states)
        if not window:
            return limits
        windows = sequences * limits.pages_per_window
        if self.pages <= -(-self.context // self.page_tokens):
            # The pool is meant for one long sequence, and a window for every stream would undo the saving.
            windows = min(windows, max(limits.pages_per_window, self.pages // 4, _LEAST_WINDOW_PAGES))
        return replace(limits, window_pages=min(windows + self.step_tokens // self.page_tokens, self.pages))


NO_STATE = -1


@dataclass(frozen=True)
class StateSlots:
    """The slots of a span's recurrent state. No other span of the step may use one that it writes."""

    source: int = NO_STATE
    """Holds the state before the span, unless the span begins its sequence."""
    target: int = 0
    """Gets the state after the span. It may be the source."""
    snapshot: int = NO_STATE
    snapshot_tokens: int = 0
    """If not 0, `snapshot` gets the state after so many of the span's tokens."""
    later: tuple[int, ...] = ()
    """More snapshots, each a token after the one before. No snapshot may be the source."""

    @property
    def snapshots(self) -> dict[int, int]:
        """The slot of each snapshot, by the count of the span's tokens that it holds."""
        slots = (self.snapshot, *self.later) if self.snapshot_tokens else ()
        return dict(enumerate(slots, self.snapshot_tokens))


# Not frozen, which would make it several times slower to build; a step has one for each sequence.
@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    position: int
    """The position of the first token; the KV of all earlier ones is in `pages` already."""
    pages: Sequence[int]
    """The sequence's pages in order, at least up to the span's last token."""
    outputs: int = 1
    """How many of the last tokens get a row of logits. Rows are numbered across the step's spans."""
    window_pages: Sequence[int] | None = None
    """As `pages`, and by default the same, in the window's pool. Those before the window are not read."""
    state_slots: StateSlots = StateSlots()


@dataclass(frozen=True, slots=True)
class KvCopy:
    """One slot of a pool, in every layer, goes to the prompt cache in host memory or comes back."""

    kind: KvKind
    device_slot: int
    host_slot: int
    to_host: bool


@dataclass(frozen=True)
class Edits:
    """Changes to a row of logits: each of `tokens`, which are distinct, is penalized and then biased."""

    tokens: NDArray[np.int32]
    penalty: NDArray[np.float32]
    """Divides a positive logit and multiplies a negative one."""
    bias: NDArray[np.float32]
    """Added afterwards; -inf bans the token."""


@dataclass(slots=True)
class SampleParams:
    """How to choose one token: edits and mask, then temperature, top-k, top-p and min-p, in that order."""

    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0
    noise: int = 0
    """64 bits that fix the random choice: equal noise and equal logits give the same token."""
    edits: Edits | None = None
    allowed: NDArray[np.uint32] | None = None
    """A bit per token, lowest bit first, `ceil(vocab / 32)` words."""
    logits_row: int | None = None
    """An earlier row, if it is not to be sampled from its own."""


class Start(NamedTuple):
    """Where a sequence stands before its first round."""

    position: int
    token: int
    """Its latest, which lies at that position and has no KV yet."""
    source: int
    """The slot of its recurrent state."""


class Snapshot(NamedTuple):
    """A slot for the recurrent state after so many of a sequence's tokens."""

    tokens: int = 0
    slot: int = NO_STATE


class Guesses(NamedTuple):
    """The tokens that a sequence is expected to have from a position on."""

    position: int = 0
    tokens: Sequence[int] = ()


@dataclass(slots=True)
class Lane:
    """One sequence's part in a round."""

    cursor: int
    """Which of the device's records holds the sequence's position, latest token and drafts between rounds."""
    start: Start | None
    """None goes on from the round just before, with no other pass sampled in between."""
    span: Span
    """As long as the check, and ending as far on as the round can reach. The device puts in the tokens, the
    position and the source. The snapshots and the target are a slot for the state after each token."""
    draft_span: Span | None
    """The same for a draft model's first pass, which has two tokens."""
    params: SampleParams
    """With no mask. Its `noise` is the seed from which that of each position is made."""
    snapshot: Snapshot = Snapshot()  # noqa: RUF009 (it is a tuple)
    """If the check comes to that state, this slot gets it in place of the span's."""
    accepts: int | None = None
    """For benchmarks: so many drafts are accepted, whatever the model samples."""
    guesses: Guesses = Guesses()  # noqa: RUF009 (it is a tuple)
    """With no head and no draft model, the drafts are taken from these. A round may have two for each row."""


@dataclass(slots=True)
class Round:
    """A check of the drafts that the round before left on the device, and then the passes that make more."""

    lanes: Sequence[Lane]
    checked: int
    """How many drafts of each lane it checks."""
    drafts: int
    """How many it makes. Both counts must fit a step with a row for each lane's latest token besides."""


class Outcome(NamedTuple):
    """What a round's check found for one lane."""

    tokens: list[int]
    """The accepted drafts, and the token after them."""
    state: int
    """The slot of the recurrent state before the last of them."""


class DraftModel(Protocol):
    """A small model beside a Runner's own, with the same two calls. They share one queue."""

    @property
    def limits(self) -> Limits: ...

    @property
    def shares_tokens(self) -> bool:
        """Whether the two have one set of sampled tokens, so that `sampled` can name the other's."""
        ...

    def forward(self, spans: Sequence[Span]) -> Future[object] | None:
        """A pass that has logits may wait for its `sample`, and then has no future of its own."""
        ...

    def sample(self, sample_params: Sequence[SampleParams | None]) -> Future[NDArray[np.int32]]: ...


class Runner(Protocol):
    """A loaded model. Its futures fail with DeviceError, and after one does, all later ones do."""

    @property
    def limits(self) -> Limits: ...

    @property
    def draft(self) -> DraftModel | None: ...

    def copy_kv(self, copies: Sequence[KvCopy]) -> Future[None]:
        """Queue these copies, in order."""
        ...

    def forward(
        self, spans: Sequence[Span], *, read_logits: bool = False, sampled_next: bool = False
    ) -> Future[NDArray[np.float32]]:
        """Queue a forward pass. The result is `[rows, vocab]`, with no rows unless `read_logits`.

        `sampled_next` promises a `sample` at once. The two may go together, and only its future need wait.
        """
        ...

    def forward_head(self, spans: Sequence[Span]) -> None:
        """Queue a pass of the model's head, whose logits `sample` then sees. It may wait for the next call.

        Each token goes with the hidden state in the same place of the latest forward pass. If a span has a
        state `source`, its token goes with the hidden state behind that row of the head's last logits.
        """
        ...

    def run_round(
        self, round_: Round, *, read_logits: bool = False
    ) -> tuple[Future[NDArray[np.float32]], Future[list[Outcome]]]:
        """Queue a round. The results are its check's logits, as from `forward`, and each lane's outcome."""
        ...

    def hidden_states(self, rows: int) -> Future[NDArray[np.float32]]:
        """Queue a read of the latest forward pass's rows before the output matrix. Embedding models only."""
        ...

    def sample(
        self, sample_params: Sequence[SampleParams | None], *, feed_back: bool = True
    ) -> Future[NDArray[np.int32]]:
        """Queue the sampling of each row of the latest forward pass. The result is a token per row.

        A row that has None keeps its token. It may be repeated for rows that have had no edits or mask yet.
        Without `feed_back`, only the head may refer to it, so the first layer group need not wait for it.
        """
        ...

    def close(self) -> None: ...
