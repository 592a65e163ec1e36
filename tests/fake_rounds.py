"""A round on a FakeRunner: what the kernels of round_table.cl do, around the fake's ordinary passes."""

from dataclasses import dataclass, field, replace

from rowsplit.scheduler.sampling import noise_at
from rowsplit.step import NO_STATE, Outcome, StateSlots


@dataclass
class Cursor:
    position: int
    token: int
    source: int
    drafts: list = field(default_factory=list)
    calls: int = 0
    """How many calls the runner had had at the end of the latest round."""


def play_round(runner, round_, cursors):
    """Gives the logits of the check, and the outcomes."""
    lanes, count, head = round_.lanes, round_.checked + 1, runner.limits.head
    assert len(lanes) * (1 + max(round_.checked, round_.drafts, 1)) <= runner.limits.step_outputs
    for lane in lanes:
        assert lane.cursor < runner.limits.step_outputs // 2
        if lane.start:
            cursors[lane.cursor] = Cursor(*lane.start, calls=len(runner.calls))
    pairs = [(lane, cursors[lane.cursor]) for lane in lanes]
    assert sum(len(lane.guesses.tokens) for lane in lanes) <= 2 * runner.limits.step_outputs
    for lane, at in pairs if not head and not runner.draft else ():
        at.drafts = lane.guesses.tokens[at.position + 1 - lane.guesses.position :]
    assert all(at.calls == len(runner.calls) and len(at.drafts) >= round_.checked for _, at in pairs)

    slots = [_slots(lane, at, count) if runner.limits.states else [NO_STATE] * count for lane, at in pairs]
    spans = [
        _at(lane.span, [at.token, *at.drafts[: count - 1]], at.position, count, _state_slots(at.source, own))
        for (lane, at), own in zip(pairs, slots, strict=True)
    ]
    runner.forward(spans)
    logits = runner._rows
    runner.sample([_params(lane, at.position + 1 + n) for lane, at in pairs for n in range(count)])
    outcomes, following = [], []
    for index, ((lane, at), span) in enumerate(zip(pairs, spans, strict=True)):
        tokens = [runner.tokens[index * count + n] for n in range(count)]
        accepted = next((n for n in range(count - 1) if tokens[n] != at.drafts[n]), count - 1)
        accepted = accepted if lane.accepts is None else lane.accepts
        at.position, at.token = at.position + accepted + 1, max(tokens[accepted], 0)
        at.source, at.drafts = slots[index][accepted], []
        outcomes.append(Outcome(tokens[: accepted + 1], at.source))
        if head:
            ids = [max(token, 0) for token in tokens[: accepted + 1]]
            following.append(_at(lane.span, ids, span.position, int(round_.drafts > 0)))
            # The fake's head can give logits only for a span's last tokens, so it skips the rejected rows.
            first = sum(len(each.tokens) for each in following)
            runner._hidden[first : first + count - accepted - 1] = []
        elif round_.drafts:
            following.append(_at(lane.draft_span, [span.tokens[accepted], at.token], at.position - 1, 1))
    if following:
        _draft(runner, pairs, following, round_.drafts)
    for _, at in pairs:
        at.calls = len(runner.calls)
    return logits, outcomes


def _draft(runner, pairs, spans, drafts):
    head = runner.limits.head
    drafter, forward = (runner, runner.forward_head) if head else (runner.draft, runner.draft.forward)
    if head and not drafts:
        forward(spans)
    for made in range(drafts):
        if made:
            ahead = {"layer": made - 1, "assistant": -1, None: made}[head]
            spans = [
                _at(
                    lane.draft_span or lane.span,
                    at.drafts[-1:],
                    at.position + ahead,
                    1,
                    StateSlots(row if head else NO_STATE),
                )
                for row, (lane, at) in enumerate(pairs)
            ]
        forward(spans)
        drafter.sample([replace(_params(lane, at.position + 1 + made), edits=None) for lane, at in pairs])
        for row, (_, at) in enumerate(pairs):
            at.drafts.append(max(runner.tokens[row], 0))


def _at(span, tokens, position, outputs, state_slots=None):
    assert position + len(tokens) <= span.position + len(span.tokens)
    state_slots = state_slots or StateSlots()
    return replace(span, tokens=tokens, position=position, outputs=outputs, state_slots=state_slots)


def _params(lane, position):
    return replace(lane.params, noise=noise_at(lane.params.noise, position))


def _slots(lane, at, count):
    """The slot for the state after each token."""
    slots = [*lane.span.state_slots.snapshots.values(), lane.span.state_slots.target]
    assert len(slots) == count
    if at.source in slots:
        slots[slots.index(at.source)], slots[-1] = slots[-1], at.source
    if 0 < lane.snapshot.tokens - at.position <= count:
        slots[lane.snapshot.tokens - at.position - 1] = lane.snapshot.slot
    return slots


def _state_slots(source, slots):
    *snapshots, target = slots
    return StateSlots(source, target, *((snapshots[0], 1, tuple(snapshots[1:])) if snapshots else ()))
