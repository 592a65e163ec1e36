"""The prompt cache, shared steps, batches for layer groups and drafts, on real workers.

With `deterministic`, a device gives the same bits however a step is made up, so replies must be equal.
"""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest

from family_models import TINY, assistant_of, write_family

SMALL = {"context": 256, "step_tokens": 48, "streams": 16, "deterministic": True}
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
FEW_TOKENS = dict.fromkeys((40, 41), 50)
"""A bias that leaves so few tokens that n-grams are often right."""
slow = pytest.mark.portability


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("families")
    names = "gemma4", "qwen35moe"
    shapes = {name: TINY[name] for name in names}
    shapes |= {f"{name} with a head": replace(TINY[name], mtp="too") for name in ("qwen35moe", "deepseek2")}
    shapes["mtp-gemma4"] = assistant_of(TINY["gemma4"], embed=64, heads=2)
    found = {name: write_family(folder / f"{name}.gguf", shape) for name, shape in shapes.items()}
    return found | {"llama": tiny_llama}


def words(count, seed):
    return np.random.default_rng(seed).integers(6, 262, count).tolist()


def ids(reply):
    return [token.id for token in reply.logprobs]


def assert_as_if_alone(engine, prompt, reply, plain=None):
    """`plain` is the reply with no drafts, cache or neighbours."""
    found = [token.logprob for token in reply.logprobs]
    expected = [token.logprob for token in engine.score(prompt, ids(reply))]
    assert found == expected
    assert plain is None or ids(reply) == ids(plain)


@pytest.mark.parametrize(
    ("name", "devices", "options"),
    [
        ("qwen35moe", "@", {}),
        pytest.param("gemma4", "@", {}, marks=slow),
        pytest.param("llama", "@,@/2", {"split": "row", "kv_type": "q8_0"}, marks=slow),
    ],
)
def test_conversations_that_take_turns_come_back_from_host_memory(target, models, name, devices, options):
    with target.engine(models[name], devices, **SMALL, **options) as engine:
        chats, turns = [words(170, seed) for seed in range(3)], []
        for turn in range(3):
            for chat in chats:
                reply = engine.reply(chat, max_tokens=8, **GREEDY)
                assert reply.usage.cached_tokens >= 160 if turn else not reply.usage.cached_tokens
                turns.append((list(chat), reply))
                chat += ids(reply) + words(9, turn)
        assert engine._core.statistics().pages_on_host >= 10
        for prompt, reply in turns:
            assert_as_if_alone(engine, prompt, reply)


def test_a_short_prompt_behind_a_long_one_ends_first_and_a_stream_goes_on(target, models):
    prompts = [words(1900, 0), words(9, 1)]
    with target.engine(models["llama"], **SMALL | {"context": 2048}, draft="none") as engine:
        generation = engine._prepare(prompts, {"max_tokens": 12, **GREEDY})
        order = [piece.index for piece in generation.pieces()]
        assert order == sorted(order, reverse=True) and len(set(order)) == 2


@slow
def test_streams_on_layer_groups_take_turns_and_read_as_they_do_alone(target, models):
    prompts = [words(5 + seed, seed) for seed in range(8)]
    with target.engine(models["llama"], "@,@", **SMALL, kv_tokens=1024, draft="none") as engine:
        replies, counts = engine.replies(prompts, max_tokens=40, **GREEDY), engine._core.statistics()
        assert counts.steps >= 2 * 39
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_as_if_alone(engine, prompt, reply, engine.reply(prompt, max_tokens=40, **GREEDY))


@pytest.mark.parametrize(
    ("name", "draft", "devices", "options"),
    [
        ("qwen35moe", "ngram", "@", {}),
        ("llama", "llama", "@", {}),
        ("qwen35moe with a head", "auto", "@", {}),
        pytest.param("qwen35moe with a head", "mtp", "@/2", {"split": "row"}, marks=slow),
        pytest.param("deepseek2 with a head", "mtp", "@,@", {}, marks=slow),
        pytest.param("gemma4", "mtp", "@", {}, marks=slow),
        pytest.param("gemma4", "mtp-gemma4", "@,@/2", {"split": "row", "transport": "staged"}, marks=slow),
        pytest.param("gemma4", "ngram", "@", {}, marks=slow),
        pytest.param("qwen35moe", "qwen35moe", "@", {}, marks=slow),
        pytest.param("llama", "gemma4", "@/2", {"split": "row", "transport": "staged"}, marks=slow),
        pytest.param("llama", "llama", "@,@/2", {"split": "row"}, marks=slow),
    ],
)
@pytest.mark.rotated(2)
def test_drafts_change_no_reply_even_if_a_worker_is_killed(target, models, name, draft, devices, options):
    prompts = [words(40, 0), words(7, 1), words(70, 2)]
    bias = {"logit_bias": FEW_TOKENS} if draft == "ngram" else {}
    # At this temperature the noise, which drafters share, decides so much that a random one is often right.
    # Without a penalty, a head or a draft model works in rounds, where the device makes that noise.
    hot = GREEDY | {"temperature": 3, "seed": 3}
    samplings = [GREEDY, hot | {"repeat_penalty": 2}, hot | {"logit_bias": {7: 9}}]
    requests = [{"max_tokens": 50, **sampling, **bias} for sampling in samplings]
    with target.engine(models[name], **SMALL, draft="none") as engine:
        plain = [engine.replies(prompts, **request) for request in requests]

    drafting = {"draft": models.get(draft, draft), "draft_tokens": 3}
    with target.engine(models[name], devices, **SMALL, **options, **drafting) as engine:
        drafted = [engine.replies(prompts, **requests[0])]
        os.kill(engine.sessions[-1].pid, signal.SIGKILL)
        drafted += [engine.replies(prompts, **request) for request in requests[1:]]
        counts, head = engine._core.statistics(), engine._core._recovery.model.limits.head
        for replies, expected in zip(drafted, plain, strict=True):
            for each in zip(prompts, replies, expected, strict=True):
                assert_as_if_alone(engine, *each)
    assert counts.recoveries == 1 and counts.drafted_tokens > counts.accepted_tokens > 0
    assert bool(head) == (draft == "auto" or "mtp" in draft)
    if draft == name:
        assert all(each.usage.accepted_tokens >= 0.8 * each.usage.drafted_tokens > 0 for each in drafted[0])


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("qwen35moe with a head", "mtp"),
        pytest.param("gemma4", "mtp", marks=slow),
        pytest.param("llama", "llama", marks=slow),
    ],
)
def test_rounds_draft_what_the_host_would_and_their_reply_is_cached(target, models, monkeypatch, name, draft):
    hot = {"max_tokens": 110, "ignore_eos": True, "temperature": 2, "seed": 1}
    with target.engine(models[name], **SMALL, draft=models.get(draft, draft), draft_tokens=3) as engine:
        runner, rounds = engine._core._recovery.model, []
        run_round = runner.run_round

        def watched(round_, **keywords):
            logits, outcomes = run_round(round_, **keywords)
            rounds.append(outcomes)
            return logits, outcomes

        monkeypatch.setattr(runner, "run_round", watched)
        engine.reply(prompt := words(40, 5), **hot)
        count = len(rounds)
        text = [token for each in rounds for token in each.result()[0].tokens]
        # A penalty that changes no logit keeps the host in every step.
        by_host = engine.reply(prompt, **hot, logprobs=0, presence_penalty=1e-30)
        assert len(rounds) == count and text == ids(by_host)[1 : 1 + len(text)] and len(text) > 105
        # The first round has no drafts to check, so the two runs may part their steps differently.
        assert len(text) - len(rounds) == pytest.approx(by_host.usage.accepted_tokens, abs=3)
        assert by_host.usage.accepted_tokens > 15

        prompt = words(40, 6)
        going_on = prompt + ids(engine.reply(prompt, **hot, logprobs=0))
        reply = engine.reply(going_on, max_tokens=8, **GREEDY)
        assert reply.usage.cached_tokens == 128
        assert_as_if_alone(engine, going_on, reply)


@pytest.mark.parametrize("devices", ["@", pytest.param("@/2", marks=slow)])
def test_ngram_rounds_change_no_reply(target, models, monkeypatch, devices):
    monkeypatch.setattr("rowsplit.lower.rounds.NGRAM_KINDS", ("cpu", "gpu"))
    # Long runs of one token, now and then broken by another.
    request = GREEDY | {"max_tokens": 150, "temperature": 1, "seed": 2, "logit_bias": {40: 50, 41: 44}}
    prompts, ahead = [[40] * 37, words(9, 1) + [40] * 50], []
    with target.engine(
        models["llama"], devices, **SMALL, split="row", draft="ngram", draft_tokens=3
    ) as engine:
        runner = engine._core._recovery.model
        run_round = runner.run_round

        def watched(round_, **keywords):
            logits, outcomes = run_round(round_, **keywords)
            ahead.extend([outcomes] * (round_.lanes[0].start is None))
            return logits, outcomes

        monkeypatch.setattr(runner, "run_round", watched)
        drafted = engine.replies(prompts, **request)
        found = {len(outcome.tokens) for each in ahead for outcome in each.result()}
        assert len(ahead) > 5 and 4 in found and min(found) < 4
        # A penalty that changes no logit keeps the host in every step.
        for each in zip(
            prompts, drafted, engine.replies(prompts, **request, presence_penalty=1e-30), strict=True
        ):
            assert_as_if_alone(engine, *each)


@slow
@pytest.mark.parametrize("name", ["qwen35moe with a head", "gemma4"])
@pytest.mark.parametrize(("devices", "transport"), [("@/3", "auto"), ("@,@/2", "auto"), ("@/2,@", "staged")])
@pytest.mark.rotated(3)
def test_a_head_makes_the_same_drafts_on_any_split(target, models, name, devices, transport):
    counts = []
    for spec, split in (("@", {}), (devices, {"split": "row", "transport": transport})):
        with target.engine(models[name], spec, **SMALL, **split, draft="mtp", draft_tokens=3) as engine:
            reply = engine.reply(words(70, 0), max_tokens=90, **GREEDY | {"temperature": 2, "seed": 1})
            counts.append((ids(reply), reply.usage.drafted_tokens, reply.usage.accepted_tokens))
    assert counts[0] == counts[1] and counts[0][1] > counts[0][2] > 10
