"""Drafted replies against plain ones, and the choice of how much to draft."""

import random
import zlib
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fake_runner import VOCAB, Client, FakeRunner, SimulatedTime, alone, logits_after
from rowsplit.scheduler.drafts.ngram import NgramDrafter
from rowsplit.scheduler.loop import Scheduler
from rowsplit.scheduler.request import Request, Token
from rowsplit.scheduler.sampling import Sampling
from rowsplit.scheduler.sequence import SequenceState
from rowsplit.step import HostSlotCounts

GREEDY = Sampling(temperature=0)
SAMPLINGS = [GREEDY, Sampling(seed=1), Sampling(seed=2, repeat_penalty=1.1, frequency_penalty=0.05)]
KINDS = [{}, {"window": 6}, {"recurrent": True}, {"window": 9, "recurrent": True}]
HEADS = ["layer", "assistant"]
DRAFTERS = ["ngram", "model", "model in place", *HEADS]
IN_ROUNDS = DRAFTERS[2:]
BIASED = Sampling(seed=4, logit_bias={3: 1.5, 9: -np.inf})


def repetitive(chance, salt=0):
    """Logits that lean, by that chance, to the token from five before. They still depend on all tokens."""

    def logits(tokens):
        row = logits_after(tokens)
        if len(tokens) >= 5 and zlib.crc32(np.asarray(tokens, np.int64).tobytes(), salt) < chance * 2**32:
            row[tokens[-5]] += 12
        return row

    return logits


def model(logits, **keywords):
    runner = FakeRunner(**keywords)
    runner.logits = logits
    return runner


class NoSumOfSeven:
    """A grammar whose every mask depends on all the tokens that it has accepted."""

    def __init__(self):
        self.total = 0

    def allowed(self):
        bits = (np.arange(VOCAB) + self.total) % 7 != 0
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def accept(self, token):
        self.total += token


@pytest.mark.parametrize("seed", range(168))
def test_drafted_replies_are_the_plain_ones_through_stops_cancels_preemption_and_failures(seed):
    rng, rounds = random.Random(seed), seed >= 120
    logits = repetitive(rng.choice([0.4, 0.8, 1]))

    def new_runner(error=None, dies_at_step=None):
        page_tokens = rng.choice([4, 16])
        sizes = {"page_tokens": page_tokens, "pages": rng.choice([96, 160, 800]) // page_tokens}
        sizes["step_outputs"], drafter = rng.choice([4 + 8 * rounds, 16]), DRAFTERS[seed // 4 % 5]
        drafter = ["ngram", *IN_ROUNDS][seed // 4 % 4] if rounds else drafter
        own = rng.choice([logits, repetitive(0.7, salt=1)])
        runner = model(
            logits,
            step_tokens=rng.choice([5, 16, 64]),
            head=drafter if drafter in HEADS else None,
            streams=rng.choice([1, 3, 4 + 8 * rounds]),
            draft_tokens=rng.choice([1, 3, 8]),
            fixed_drafts=True,
            decode_batches=rng.choice([1, 1, 1 if drafter == "model in place" else 2]),
            rounds=rounds and (drafter != "ngram" or seed % 4 < 2),
            prompt_cache=HostSlotCounts(*(rng.choice([0, 30]) for _ in range(3))),
            dies_at_step=dies_at_step,
            **sizes,
            **KINDS[seed % 4],
        )
        runner.head_logits = own
        if drafter.startswith("model"):
            dies = dies_at_step and rng.choice([None, dies_at_step // 2])
            runner.draft = model(own, dies_at_step=dies, **sizes, **rng.choice(KINDS[: 2 if rounds else 4]))
        if drafter == "model in place":
            runner.share_tokens(runner.draft)
        return runner

    runner = new_runner(dies_at_step=rng.choice([None, rng.randrange(50)]))
    with closing(Scheduler(runner, recover=new_runner, most_ahead=rng.randrange(4))) as scheduler:
        clients, cancelled = [], []
        for _ in range(9):
            # A penalty or a grammar keeps its neighbours out of rounds too, so they are rare there.
            blind = rounds and rng.random() < 0.85
            request = Request(
                random.Random(rng.randrange(3)).choices(range(VOCAB), k=rng.randint(5, 40)),
                rng.choice([*SAMPLINGS[:2], BIASED] if blind else SAMPLINGS),
                rng.randint(1, 45),
                frozenset(rng.sample(range(VOCAB), 2)),
                logprobs=rng.choice([None, 0]),
                constraint=None if blind else rng.choice([None, None, NoSumOfSeven()]),
            )
            clients.append(Client(scheduler, request))
            if rng.random() < 0.2:
                cancelled.append(rng.choice(clients))
                scheduler.cancel(cancelled[-1].sequence)
        clients.append(Client(scheduler, Request([1, 2, 3] * 3, GREEDY, 45)))
        for client in clients:
            request = client.request
            expected = alone(replace(request, constraint=request.constraint and NoSumOfSeven()), logits)
            assert client.end.error is None
            assert client.tokens == (expected[: len(client.tokens)] if client in cancelled else expected)
            for count, event in enumerate(client.events[:-1] if request.logprobs == 0 else []):
                row = logits([*request.prompt, *expected[:count]])
                assert event.logprobs.chosen == pytest.approx(
                    row[event.id] - np.logaddexp.reduce(row), abs=1e-4
                )
        totals, pool = scheduler.statistics(), scheduler._queue.batcher.pool
    assert totals.accepted_tokens <= totals.drafted_tokens > 0
    assert totals.drafted_tokens == sum(client.end.drafted_tokens for client in clients)
    assert totals.accepted_tokens == sum(client.end.accepted_tokens for client in clients)
    pool.begin_step()
    assert pool.available + pool.windows.available + pool.states.available == (
        pool.pages + pool.windows.size + pool.states.size
    )


def perfectly_drafted(drafter, **keywords):
    drafter, _, rounds = drafter.partition(", ")
    head = drafter if drafter in HEADS else None
    runner = FakeRunner(draft_tokens=3, fixed_drafts=True, head=head, rounds=bool(rounds), **keywords)
    if drafter.startswith("model"):
        runner.draft = FakeRunner(**keywords | ({"recurrent": False} if rounds else {}))
    if drafter == "model in place":
        runner.share_tokens(runner.draft)
    return runner


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS[:2])
@pytest.mark.parametrize("drafter", [*DRAFTERS[1:], *(f"{name}, rounds" for name in IN_ROUNDS)])
def test_a_drafter_equal_to_the_model_is_always_right_and_its_reply_is_cached(drafter, kind, sampling):
    runner = perfectly_drafted(drafter, **kind)
    with closing(Scheduler(runner)) as scheduler:
        client = Client(scheduler, Request(list(range(40)), sampling, 61))
        assert client.tokens == alone(client.request)
        assert client.end.accepted_tokens == client.end.drafted_tokens > 30
        again = Client(scheduler, Request([*range(40), *client.tokens], sampling, 9))
        assert again.end.cached_tokens >= 96 and isinstance(again.events[0], Token)
        assert again.end.accepted_tokens == again.end.drafted_tokens > 0
    assert sum(span.position == 0 for step in (runner.draft or runner).steps for span in step) == 1


@pytest.mark.parametrize(("decode_batches", "rounds"), [(1, ""), (2, ""), (1, ", rounds")])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("drafter", ["model", *HEADS])
def test_a_rejected_draft_leaves_no_trace_in_the_drafter(drafter, kind, decode_batches, rounds):
    """The drafter is wrong at every fifth position, and must be right at all the others."""

    def logits(tokens):
        return logits_after(tokens) * (1 if len(tokens) % 5 else -1)

    drafter += " in place" * (drafter == "model" and decode_batches == 1)
    sizes = {"step_outputs": 12, "streams": 12 if rounds else 3, "decode_batches": decode_batches}
    runner = perfectly_drafted(drafter + rounds, **sizes, **kind)
    runner.head_logits = logits
    if runner.draft:
        runner.draft.logits = logits
    with closing(Scheduler(runner)) as scheduler:
        clients = [Client(scheduler, Request(list(range(n, 3 * n)), GREEDY, 80)) for n in (3, 7, 12)]
        assert all(client.tokens == alone(client.request) for client in clients)
    checked = [span for step in runner.checked for span in step if span.drafts]
    assert len(checked) > 30
    for span in checked:
        for length in range(len(span.tokens) - span.drafts, len(span.tokens)):
            assert span.tokens[length] == logits(span.tokens[:length]).argmax()


@pytest.mark.parametrize("drafter", DRAFTERS[2:])
def test_the_device_has_work_queued_whenever_the_host_reads_a_step(monkeypatch, drafter):
    runner = perfectly_drafted(drafter, paused=drafter in HEADS)
    if runner.draft:
        runner._unsettled = runner.draft._unsettled = []
    clock = SimulatedTime(monkeypatch, runner, lambda tokens: 0.001)
    reply, queued = clock.submit(Request([1, 2, 3], GREEDY, 90)), []
    while len(reply) < 80:
        runner._unsettled and runner.settle(1)
        queued.append(len(runner._unsettled))
        clock.queue.advance()
    assert min(queued[8:]) > 0 and clock.totals.accepted_tokens > 50


@pytest.mark.parametrize("arrival", range(1, 20, 3))
def test_a_newcomer_waits_only_until_rounds_have_taken_their_snapshot(monkeypatch, arrival):
    """Rounds leave two slots for state, a snapshot takes one for a while, and a cached prefix needs both."""
    sizes = {"streams": 4, "step_outputs": 16, "draft_tokens": 5, "recurrent": True}
    runner = FakeRunner(fixed_drafts=True, head="layer", rounds=True, paused=True, **sizes)
    clock, system = SimulatedTime(monkeypatch, runner, lambda tokens: 0.001), list(range(17))

    def run_until(reply, length):
        while len(reply) < length:
            runner._unsettled and runner.settle(1)
            clock.queue.advance()

    run_until(clock.submit(Request(system, GREEDY, 1)), 1)
    long_reply = clock.submit(Request([40, 41, 42], GREEDY, 240))
    run_until(long_reply, arrival)
    run_until(clock.submit(Request([*system, 30], GREEDY, 1)), 1)
    assert len(long_reply) < arrival + 80


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], [3, 4, 9, 2]),
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1, 2]),
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),
    ],
)
def test_ngrams_follow_the_longest_match_and_then_the_latest(tokens, draft):
    sequence = SequenceState(Request(tokens), FakeRunner().limits)
    assert NgramDrafter().draft({sequence: 4}).tokens.result() == {sequence: draft}


def bound_by_memory(tokens):
    return 0.02 + 0.001 * tokens


def bound_by_arithmetic(tokens):
    return 0.001 + 0.02 * tokens


def speedup(monkeypatch, chance, seconds, streams=1, **keywords):
    """Over no drafting; and the runner that drafted."""
    times = []
    for draft_tokens in (0, 15):
        sizes = {"context": 512, "pages": 128 * streams, "step_tokens": 64, "step_outputs": 32}
        runner = model(repetitive(chance), paused=True, draft_tokens=draft_tokens, **sizes)
        clock = SimulatedTime(monkeypatch, runner, seconds, **keywords)
        replies = [clock.submit(Request(range(n, n + 9), GREEDY, 300)) for n in range(streams)]
        clock.run(lambda replies=replies: min(map(len, replies)) == 300)
        times.append(clock.now)
    return times[0] / times[1], runner


def test_drafts_grow_where_they_are_accepted_and_cheap(monkeypatch):
    assert speedup(monkeypatch, 0.98, bound_by_memory)[0] > 4


@pytest.mark.parametrize(
    ("chance", "seconds", "streams"),
    [(0, bound_by_memory, 1), (0.7, bound_by_arithmetic, 1), (0.7, bound_by_arithmetic, 8)],
)
def test_drafts_stop_where_they_would_lose_and_steps_are_queued_ahead_again(
    monkeypatch, chance, seconds, streams
):
    gain, runner = speedup(monkeypatch, chance, seconds, streams)
    assert gain > 0.95
    assert sum(step[0].tokens[0] < 0 for step in runner.steps) > 0.6 * len(runner.steps)


def test_synthetic_acceptance_does_all_the_work_and_accepts_by_chance(monkeypatch):
    runner = FakeRunner(paused=True, context=2048, pages=512, draft_tokens=3, fixed_drafts=True)
    clock = SimulatedTime(monkeypatch, runner, bound_by_memory, synthetic_acceptance=0.75)
    reply = clock.submit(Request([1], GREEDY, 1500))
    clock.run(lambda: len(reply) == 1500)
    assert {len(step[0].tokens) for step in runner.steps[1:-2]} == {4}
    assert 1500 / len(runner.steps) == pytest.approx(1 + 0.75 + 0.75**2 + 0.75**3, rel=0.05)


class TimedDevice:
    """One queue for a model and its drafter, whose answers reach the host late, and in bursts if asked."""

    def __init__(self, monkeypatch, runner, pass_seconds, burst_seconds, stalls):
        self.clock = SimulatedTime(monkeypatch, runner, None, synthetic_acceptance=0.75)
        self.free_at, self.answers, self.burst_seconds, self.stalls = 0.0, [], burst_seconds, stalls
        self._time(runner, "forward", lambda spans: self._step_seconds(sum(len(s.tokens) for s in spans)))
        self._time(runner, "forward_head", lambda spans: pass_seconds if spans[0].outputs else 0)
        if runner.draft:
            self._time(runner.draft, "forward", lambda spans: pass_seconds)
        for each in filter(None, (runner, runner.draft)):
            self._time(each, "sample", lambda params: 0)

    def _step_seconds(self, tokens):
        self.stalls -= tokens > 1
        return 0.00174 if tokens == 1 else 0.00245 + 0.00025 * (tokens > 8) + 0.02 * (self.stalls >= 0)

    def _time(self, runner, name, seconds):
        call = getattr(runner, name)

        def timed(argument, **keywords):
            self.free_at = max(self.free_at, self.clock.now + 0.0001) + seconds(argument)
            due = -(-(self.free_at + 0.0001) // self.burst_seconds) * self.burst_seconds
            self.answers.append((due, future := Future(), call(argument, **keywords).result()))
            return future

        setattr(runner, name, timed)

    def tokens_per_second(self, count, prompt=(1,)):
        reply = self.clock.submit(Request(prompt, GREEDY, count))
        while self.clock.queue.advance() or len(reply) < count:
            self.clock.now, future, result = self.answers.pop(0)
            future.set_result(result)
        return count / self.clock.now


@pytest.mark.parametrize(("burst_seconds", "stalls"), [(1e-6, 0), (1e-6, 7), (0.0005, 0)])
@pytest.mark.parametrize("drafter", ["model in place", "layer"])
def test_drafts_that_pay_on_a_fast_device_go_on_after_stalls(monkeypatch, drafter, burst_seconds, stalls):
    runner = perfectly_drafted(drafter, context=1024, pages=256, step_outputs=16)
    runner.limits = replace(runner.limits, draft_tokens=15, fixed_drafts=False)
    device = TimedDevice(monkeypatch, runner, 0.0003, burst_seconds, stalls)
    speed = device.tokens_per_second(1000)
    assert sum(len(step[0].tokens) > 2 for step in runner.steps[-100:]) > 90
    assert speed * 0.00174 > (0.95 if stalls else 1.25)


class TimedRounds(TimedDevice):
    """A device that runs rounds. Each answer takes up to `delay_seconds` to reach the host, in order."""

    def __init__(self, monkeypatch, drafter, check_seconds, pass_seconds, delay_seconds, stalls=0):
        runner = perfectly_drafted(f"{drafter}, rounds", context=1024, pages=256, step_outputs=16)
        runner.limits = replace(runner.limits, draft_tokens=15, fixed_drafts=False)
        chance = None if drafter == "ngram" else 0.75
        self.clock = SimulatedTime(monkeypatch, runner, None, synthetic_acceptance=chance)
        self.free_at, self.answers, self.lengths, self.idle_seconds = 0.0, [], [], []
        self._random, self._delay_seconds = random.Random(0), delay_seconds
        plain = {"forward": runner.forward, "sample": runner.sample}
        timed = {
            "forward": lambda spans, **more: self._run(
                plain["forward"](spans, **more), seconds(spans[0].outputs - 1)
            ),
            "sample": lambda *given, **more: self._run(plain["sample"](*given, **more), 0),
        }
        run_round = runner.run_round

        def seconds(drafts):
            return check_seconds(drafts) if drafts > 0 else 0.00173

        def timed_round(round_, **keywords):
            vars(runner).update(plain)
            logits, outcomes = run_round(round_, **keywords)
            vars(runner).update(timed)
            self.lengths.append(round_.checked)
            self.idle_seconds.append(max(self.clock.now - self.free_at, 0))
            stall = 0.02 * (1 < len(self.lengths) <= 1 + stalls)
            outcomes = self._run(outcomes, stall + seconds(round_.checked))
            self.free_at += round_.drafts * pass_seconds
            return logits, outcomes

        vars(runner).update(timed, run_round=timed_round)

    def _run(self, done, seconds):
        self.free_at = max(self.free_at, self.clock.now) + seconds
        due = self.free_at + self._random.uniform(0, self._delay_seconds)
        self.answers.append((max([due, *(at for at, *_ in self.answers[-1:])]), Future(), done.result()))
        return self.answers[-1][1]


@pytest.mark.parametrize("drafter", ["model in place", "layer"])
@pytest.mark.parametrize(
    ("check_seconds", "pass_seconds", "good_lengths"),
    [
        (lambda drafts: 0.002 + 0.0005 * (drafts > 7), 0.00049, {2, 3, 4}),
        (lambda drafts: 0.002 + 0.0005 * (drafts > 7), 0.00005, {6, 7}),
        (lambda drafts: 0.0012 + 0.0006 * drafts, 0.0005, {1, 2}),
    ],
)
def test_rounds_keep_a_fast_device_busy_behind_a_slow_host_and_settle_on_a_good_length(
    monkeypatch, drafter, check_seconds, pass_seconds, good_lengths
):
    device = TimedRounds(monkeypatch, drafter, check_seconds, pass_seconds, delay_seconds=0.002)
    speed = device.tokens_per_second(700)
    best = max((1 - 0.75 ** (n + 1)) / 0.25 / (check_seconds(n) + n * pass_seconds) for n in range(1, 16))
    assert speed > 0.9 * best
    assert not any(device.idle_seconds[1:-6])
    assert np.mean([length in good_lengths for length in device.lengths[40:-6]]) > 0.9


def test_rounds_stop_where_they_would_lose_and_go_on_after_stalls(monkeypatch):
    losing = TimedRounds(monkeypatch, "layer", lambda drafts: 0.00173 * (1 + drafts), 0.0002, 0.0002)
    assert losing.tokens_per_second(700) * 0.00173 > 0.92 and 0 < len(losing.lengths) < 50
    stalled = TimedRounds(monkeypatch, "layer", lambda drafts: 0.002, 0.0003, 0.0002, stalls=4)
    stalled.tokens_per_second(700)
    assert sum(length > 1 for length in stalled.lengths) > 150


@pytest.mark.parametrize(("chance", "least_gain"), [(0, 0.99), (0.5, 0.97), (1, 8)])
def test_ngrams_on_a_fast_device_cost_nothing_unless_they_pay_and_long_copies_are_queued_ahead(
    monkeypatch, chance, least_gain
):
    device = TimedRounds(monkeypatch, "ngram", lambda drafts: 0.0022, 0, delay_seconds=0.002)
    device.clock.runner.logits = repetitive(chance)
    assert device.tokens_per_second(900, prompt=range(9)) * 0.00173 > least_gain
    assert (device.idle_seconds.count(0) > 40) == (chance == 1)


@pytest.mark.parametrize("chance", [0, 0.75, 1])
def test_rounds_accept_by_the_synthetic_chance_with_little_luck(chance):
    runner = perfectly_drafted("layer, rounds")
    with closing(Scheduler(runner, synthetic_acceptance=chance)) as scheduler:
        end = Client(scheduler, Request([1], GREEDY, 200)).end
    expected = (chance + chance**2 + chance**3) / 3
    assert end.accepted_tokens / end.drafted_tokens == pytest.approx(expected, rel=0.03)
