"""SmolLM2's greedy replies equal those of `transformers`, as scripts/smollm2_reference.py recorded them."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

RECORD = json.loads(Path(__file__).with_name("smollm2_replies.json").read_text())
STEP_TOKENS = 512
NEAR_TIE = 0.05
"""Keys and values are kept as halves, which can turn a smaller lead in the logits."""


@pytest.fixture(scope="module")
def engine(target):
    with target.engine(RECORD["model"], "@/2", split="row", context=1024, step_tokens=STEP_TOKENS) as engine:
        yield engine


@pytest.mark.parametrize("name", ["short", "code", "long"])
def test_greedy_replies(engine, name):
    prompt, reply, margins = (RECORD[name][key] for key in ("prompt", "reply", "margins"))
    assert name != "long" or len(prompt) > STEP_TOKENS
    ties = [at for at, margin in enumerate(margins) if margin < NEAR_TIE]
    assert len(ties) <= 3
    # After a near tie the reply goes on from the reference's choice.
    for tie, stop in pairwise([-1, *ties, len(reply)]):
        if expected := reply[tie + 1 : stop]:
            text = "".join(
                engine.generate(prompt + reply[: tie + 1], max_tokens=len(expected), temperature=0)
            )
            assert text == engine.tokenizer.decode([n for n in expected if n not in engine.tokenizer.end_ids])
