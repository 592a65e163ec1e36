"""A Runner with no device, whose logits depend on every KV slot that a sequence's page table names.

A wrong page, a stale slot or a wrong `sampled` row therefore changes the reply, which tests compare with
`alone`. It also checks each step against its limits, and what its window and recurrent state hold.
"""

import threading
import time
import zlib
from concurrent.futures import Future
from dataclasses import dataclass

import gguf
import numpy as np

from fake_rounds import play_round
from rowsplit.errors import DeviceError
from rowsplit.ops.common.step_metadata import SAMPLING, sampling_table, table_bytes
from rowsplit.scheduler.overlap import Statistics, StepQueue
from rowsplit.scheduler.request import Finished, Token
from rowsplit.scheduler.sampling import Sampler
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.step import NO_STATE, NON_FINITE, Limits

VOCAB = 64
SPELLINGS = ["<unk>", "<s>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz:\n", *(f"▁w{n}" for n in range(32))]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}bot:"


def logits_after(tokens, vocab=VOCAB):
    seed = zlib.crc32(np.asarray(tokens, np.int64).tobytes())
    return np.sin(np.arange(1, vocab + 1) * (seed / 1e5)).astype(np.float32) * 3


def choose(logits, draw):
    if not np.isfinite(logits).all():
        return NON_FINITE
    logits = logits.copy()
    if draw.edits is not None:
        assert len(set(draw.edits.tokens.tolist())) == len(draw.edits.tokens)
        old = logits[draw.edits.tokens]
        penalized = np.where(old > 0, old / draw.edits.penalty, old * draw.edits.penalty)
        logits[draw.edits.tokens] = penalized + draw.edits.bias
    if draw.allowed is not None:
        logits[np.unpackbits(draw.allowed.view(np.uint8), bitorder="little")[: len(logits)] == 0] = -np.inf
    if logits.max() == -np.inf:
        return NON_FINITE
    if draw.temperature and draw.top_k != 1:
        logits = logits / draw.temperature + np.random.default_rng(draw.noise).gumbel(size=len(logits))
    return int(logits.argmax())


def alone(request, logits_after=logits_after):
    """The reply to a request, worked out with no scheduler and no pages."""
    tokens = list(request.prompt)
    sampler = Sampler(request.sampling, len(tokens))
    for _ in range(request.max_tokens):
        allowed = request.constraint and request.constraint.allowed()
        token = choose(logits_after(tokens), sampler.sample_params(len(tokens), tokens, allowed))
        if token in request.stop_tokens:
            break
        if request.constraint:
            request.constraint.accept(token)
        tokens.append(token)
    return tokens[len(request.prompt) :]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


@dataclass(frozen=True)
class Checked:
    """All the tokens up to the end of a span, of which the last `drafts` are drafts."""

    tokens: list
    drafts: int


@dataclass(frozen=True)
class FakeSession:
    name: str = "fake0"
    pid: int = 0
    driver: str = "fake"
    device: str = "Fake Device"
    host_bytes: int = 0


class FakeRunner:
    """`nan_token` gives NaN logits to all that attends to it, and `poison_token` breaks the runner."""

    sessions = (FakeSession(),)
    bytes_per_token = 1000
    draft = None
    shares_tokens = False

    def __init__(
        self,
        *,
        paused=False,
        nan_token=None,
        poison_token=None,
        dies_at_step=None,
        window=0,
        recurrent=False,
        **limits,
    ):
        sizes = {
            "vocab": VOCAB,
            "context": 256,
            "page_tokens": 4,
            "pages": 128,
            "step_tokens": 16,
            "step_outputs": 4,
        }
        self.limits = Limits(**sizes | limits).with_state(window, recurrent=recurrent)
        self._windows, self._states = {}, {NO_STATE: []}
        self.nan_token, self.poison_token, self.dies_at_step = nan_token, poison_token, dies_at_step
        self.steps, self.sample_params, self.calls, self.checked = [], [], [], []
        self.closed = self.dead = False
        self._kv = np.full((self.limits.pages, self.limits.page_tokens, 3), -7)
        """Each slot's token, its position, and the next token as the head was given it."""
        self._rows, self.tokens, self._fed_back = None, {}, True
        self._host, self.copies, self._cursors = {}, [], {}
        self._lock = threading.Lock()
        self._unsettled = [] if paused else None

    def describe(self):
        return "fake0 holds it all"

    def measure_bandwidth(self):
        return 1e9

    def expert_counts(self):
        return 0, 0

    def close(self):
        self.closed = True

    def logits(self, tokens):
        return logits_after(tokens, self.limits.vocab)

    def copy_kv(self, copies):
        self.copies += copies
        for copy in copies:
            assert 0 <= copy.host_slot < getattr(self.limits.prompt_cache, copy.kind)
            pool = {"pages": self._kv, "windows": self._windows, "states": self._states}[copy.kind]
            slots = [(copy.device_slot, at) for at in range(self.limits.page_tokens)]
            for at, slot in enumerate([copy.device_slot] if copy.kind == "states" else slots):
                if copy.to_host:
                    self._host[copy.kind, copy.host_slot, at] = pool[slot].copy()
                else:
                    pool[slot] = self._host[copy.kind, copy.host_slot, at]
        return self._future(None)

    def forward(self, spans, *, read_logits=False, sampled_next=False):
        limits = self.limits
        assert not self.closed
        assert 0 < sum(len(span.tokens) for span in spans) <= limits.step_tokens
        assert max(len(spans), sum(span.outputs for span in spans)) <= limits.step_outputs
        self.dead |= len(self.steps) == self.dies_at_step
        self.steps.append(list(spans))
        self.calls.append("forward")
        written, rows = set(), []
        for span in spans:
            assert span.position + len(span.tokens) <= limits.context
            for position, token in enumerate(span.tokens, span.position):
                assert token >= 0 or self._fed_back
                token = self._id(token)
                self.dead |= token == self.poison_token
                slot = span.pages[position // limits.page_tokens], position % limits.page_tokens
                assert slot not in written
                written.add(slot)
                self._kv[slot] = token, position, -7
        sequences = []
        for span in spans:
            stop = span.position + len(span.tokens)
            tokens, positions, _ = self._kv[np.asarray(span.pages)].reshape(-1, 3)[:stop].T
            assert positions.tolist() == list(range(stop))
            sequences.append(tokens.tolist())
            for length in range(stop - span.outputs + 1, stop + 1):
                rows.append(
                    self.logits(tokens[:length]) * (np.nan if self.nan_token in tokens[:length] else 1)
                )
        if limits.window:
            self._slide(spans, sequences)
        if limits.states:
            self._state_slots(spans, sequences)
        self._rows, self._edited = np.array(rows, np.float32).reshape(-1, limits.vocab), set()
        self.checked.append(
            [
                Checked(each, span.outputs - 1)
                for span, each in zip(spans, sequences, strict=True)
                if span.outputs
            ]
        )
        self._hidden = [
            tokens[: at + 1]
            for span, tokens in zip(spans, sequences, strict=True)
            for at in range(span.position, len(tokens))
        ]
        return self._future(self._rows if read_logits else self._rows[:0])

    def share_tokens(self, draft):
        self.draft, draft.tokens, draft.shares_tokens = draft, self.tokens, True

    def _id(self, token):
        return token if token >= 0 else max(0, self.tokens.get(-1 - token, 0))

    def head_logits(self, tokens):
        return self.logits(tokens)

    def forward_head(self, spans):
        """A hidden state is all the tokens so far. The logits are `head_logits` only if its KV is right."""
        limits, hidden, outputs, rows = self.limits, iter(self._hidden), [], []
        assert sum(span.outputs for span in spans) <= limits.step_outputs
        self.calls.append("head")
        for span in spans:
            pages, source = np.asarray(span.pages), span.state_slots.source
            for at, token in enumerate(span.tokens, span.position):
                tokens = [*(next(hidden) if source == NO_STATE else self._fed[source]), self._id(token)]
                if limits.head == "layer":
                    assert len(tokens) == at + 2
                    self._kv[pages[at // limits.page_tokens], at % limits.page_tokens, 2] = tokens[-1]
                if at >= span.position + len(span.tokens) - span.outputs:
                    seen, _, following = self._kv[pages].reshape(-1, 3)[: at + 1].T
                    # A cached page may have been followed by another token.
                    inside = np.arange(1, at + 2) % limits.page_tokens != 0
                    is_right = (following == tokens[1 : at + 2])[inside].all()
                    if limits.head == "assistant":
                        is_right = seen.tolist() == tokens[: at + 1]
                    outputs.append(tokens)
                    rows.append(self.head_logits(tokens if is_right else [0]))
        if outputs:
            self._rows, self._edited, self._fed = np.array(rows, np.float32), set(), outputs
        return self._future(None)

    def _slide(self, spans, sequences):
        """A slot of the window holds all the tokens up to its own, as real KV depends on them all."""
        limits = self.limits

        def slot(span, position):
            page = span.window_pages[position // limits.page_tokens]
            assert 0 <= page < limits.window_pages
            return page, position % limits.page_tokens

        for span, tokens in zip(spans, sequences, strict=True):
            for position in range(span.position, len(tokens)):
                self._windows[slot(span, position)] = tokens[: position + 1]
        for span, tokens in zip(spans, sequences, strict=True):
            for position in range(max(0, span.position + 1 - limits.window), len(tokens)):
                assert self._windows[slot(span, position)] == tokens[: position + 1]

    def _state_slots(self, spans, sequences):
        written = {}
        for span, tokens in zip(spans, sequences, strict=True):
            state_slots = span.state_slots
            assert self._states[state_slots.source] == tokens[: span.position]
            assert 0 <= state_slots.snapshot_tokens <= len(span.tokens)
            writes = [(state_slots.target, tokens)]
            for count, slot in state_slots.snapshots.items():
                assert count <= len(span.tokens) and slot != state_slots.source
                writes.append((slot, tokens[: span.position + count]))
            for slot, state in writes:
                assert 0 <= slot < self.limits.states
                assert slot not in [
                    *written,
                    *(other.state_slots.source for other in spans if other is not span),
                ]
                written[slot] = state
        self._states |= written

    def run_round(self, round_, *, read_logits=False):
        logits, outcomes = play_round(self, round_, self._cursors)
        self.dead |= bool(self.draft and self.draft.dead)
        return self._future(logits if read_logits else logits[:0]), self._future(outcomes)

    def hidden_states(self, rows):
        return self._future(self._rows[:rows, :8])

    def sample(self, sample_params, *, feed_back=True):
        self.calls.append("sample")
        self.sample_params += filter(None, sample_params)
        assert sampling_table(sample_params).nbytes <= table_bytes(self.limits)[SAMPLING]
        assert len(sample_params) <= self.limits.step_outputs
        for row, draw in enumerate(sample_params):
            if draw is not None:
                logits_row = row if draw.logits_row is None else draw.logits_row
                assert logits_row <= row
                self.tokens[row] = choose(self._rows[logits_row], draw)
                # A device edits and masks a row in place, so it can do so only once.
                assert row not in self._edited
                self._edited |= {row} if draw.edits or draw.allowed is not None else set()
        self._fed_back = feed_back
        return self._future(
            np.array([self.tokens.get(row, 0) for row in range(len(sample_params))], np.int32)
        )

    def settle(self, count):
        """Finish the oldest `count` calls of a paused runner."""
        for _ in range(count):
            until(lambda: self._unsettled)
            self._unsettled.pop(0)()

    def resume(self):
        with self._lock:
            for settle in self._unsettled:
                settle()
            self._unsettled = None

    def _future(self, value):
        future, dead = Future(), self.dead

        def settle():
            if dead:
                future.set_exception(DeviceError("The fake worker died.", "fake0"))
            else:
                future.set_result(value)

        with self._lock:
            if self._unsettled is None:
                settle()
            else:
                self._unsettled.append(settle)
        return future


class SimulatedTime:
    """Drives a StepQueue on a clock that only the fake's steps move. `seconds(tokens)` is a step's cost."""

    def __init__(self, monkeypatch, runner, seconds, **keywords):
        self.now, self.runner, self._seconds, self._ran = 0.0, runner, seconds, 0
        monkeypatch.setattr("rowsplit.scheduler.overlap.perf_counter", lambda: self.now)
        self.totals = Statistics()
        self.queue = StepQueue(runner, self.totals, self._finish, lambda _: None, 3, **keywords)
        self.most_in_flight = 0

    def submit(self, request):
        """The list that gets the time of each of its tokens."""
        sequence, times = SequenceState(request, self.runner.limits), []
        sequence.start(lambda event: times.append(self.now))
        self.queue.batcher.waiting.append(sequence)
        return times

    def run(self, until):
        while not until():
            self.queue.advance()
            calls, unsettled = self.runner.calls, self.runner._unsettled
            self.most_in_flight = max(self.most_in_flight, len(self.runner.steps) - self._ran)
            if unsettled and calls[-len(unsettled)] == "forward":
                self.now += self._seconds(sum(len(span.tokens) for span in self.runner.steps[self._ran]))
                self._ran += 1
            if unsettled:
                self.runner.settle(1)
            else:
                assert until(), "the scheduler is stuck"

    def _finish(self, sequence, reason, error=None):
        assert error is None, error
        sequence.done = True
        self.queue.batcher.remove(sequence)


class Client:
    """Submits a request and collects its events."""

    def __init__(self, scheduler, request):
        self.request, self.events = request, []
        self.sequence = scheduler.prepare(request)
        scheduler.submit(self.sequence, self.events.append)

    @property
    def end(self):
        until(lambda: self.events and isinstance(self.events[-1], Finished))
        assert sum(isinstance(event, Finished) for event in self.events) == 1
        return self.events[-1]

    @property
    def tokens(self):
        assert self.end
        return [event.id for event in self.events if isinstance(event, Token)]


def write_text_model(path, *, tokenizer=True, template=TEMPLATE, temperature=None):
    """A GGUF with no tensors, and with a tokenizer for the fake's vocabulary."""
    writer = gguf.GGUFWriter(path, "llama")
    if tokenizer:
        writer.add_tokenizer_model("llama")
        writer.add_token_list(SPELLINGS)
        writer.add_token_scores([0.0] * VOCAB)
        writer.add_token_types([2, 3, 3] + [1] * (VOCAB - 3))
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
    if template:
        writer.add_chat_template(template)
    if temperature is not None:
        writer.add_float32("general.sampling.temp", temperature)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
