"""Plans of published shapes on machines that barely hold them, where first estimates mislead."""

from functools import cache

import pytest

from family_models import PUBLISHED, write_family
from rowsplit.cli.plan import dry_run
from rowsplit.gguf.header import read_header
from rowsplit.models.registry import build_model
from rowsplit.options import Options


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    @cache
    def model(name):
        path = tmp_path_factory.mktemp("shape") / "m.gguf"
        return build_model(read_header(write_family(path, PUBLISHED[name], "Q4_K_M", weights=False)))

    return lambda name, rig, **options: dry_run(model(name), Options(**options), rig)


def request_seconds(report):
    long_prompt = report["offload"] and report["offload"]["prefill_by_tokens"].get("2048")
    return 2048 / (long_prompt or report["predicted"]["prefill"]) + 512 / report["predicted"]["decode"]


def test_a_split_that_fits_only_with_short_steps_gives_way_to_a_faster_one(plan):
    auto, by_layers = (
        plan("Qwen3-Next-80B-A3B", "3090+3060,ram=19G", context=32768, split=split)
        for split in ("auto", "layer")
    )
    assert by_layers["step_tokens"] < 2048 <= auto["step_tokens"]
    assert request_seconds(auto) < request_seconds(by_layers)


def test_a_gpu_that_cannot_stream_a_layer_is_still_better_than_none(plan):
    both, alone = (plan("DeepSeek-V3", "4060ti,ram=512G", context=4096, devices=d) for d in (None, "cpu0"))
    assert both["step_tokens"] == 64 and request_seconds(both) < request_seconds(alone)


def test_a_long_default_context_does_not_give_up_prefill(plan):
    default, short = (plan("gemma-4-31B", "4060", context=context) for context in (None, 4096))
    assert request_seconds(default) < request_seconds(short) / 0.9
    assert any("over a tenth of the speed" in note for note in default["notes"])


def test_a_model_that_fits_under_a_named_split_fits_under_auto(plan):
    for split in ("row", "auto"):
        assert plan("GLM-4.5-Air", "3090+3060,ram=36G", context=4096, split=split)["fits"]


@pytest.mark.parametrize(
    ("name", "rig"), [("GLM-4.5-Air", "3090+3060,ram=36G"), ("Qwen3.5-35B-A3B", "3060+4060,ram=6G")]
)
def test_ram_that_cannot_hold_all_experts_goes_to_the_gpu_that_needs_it(plan, name, rig):
    report = plan(name, rig, context=4096)
    assert report["fits"] and [session["name"] for session in report["sessions"]] == ["gpu0", "gpu1"]
    assert all(use["need_bytes"] <= use["size_bytes"] - use["margin_bytes"] for use in report["memory"])


def test_a_short_default_context_is_that_of_the_split_which_holds_most(plan):
    report = plan("gemma-4-31B", "3060,ram=9G")
    assert report["fits"] and report["context"] == report["largest_context"] // 256 * 256 > 1024


def test_the_plan_says_when_the_state_of_streams_shortens_the_context(plan):
    many, few = (plan("Qwen3.5-35B-A3B", "4060,ram=16G", streams=streams) for streams in (32, 4))
    assert many["context"] < 4096 <= few["context"]
    assert any("and the context, so lower --streams" in note for note in many["notes"])


def test_a_refusal_names_about_the_longest_context_that_fits_with_any_split(plan):
    refused = plan("GLM-4.5-Air", "3090,ram=48G", context=32768)
    largest = refused["largest_context"]
    assert largest > 16384 and f"--context {largest} would fit" in refused["refusal"]
    assert plan("GLM-4.5-Air", "3090,ram=48G", context=largest)["fits"]


def test_a_cache_of_experts_that_does_not_fit_is_refused(plan):
    assert "lower --expert-cache" in plan("GLM-4.7-Flash", "3060", expert_cache="12G")["refusal"]
    assert plan("GLM-4.7-Flash", "3060", expert_cache="2G")["offload"]["expert_cache_bytes"] == 2 << 30


def test_the_plan_says_when_the_state_of_streams_displaces_weights(plan):
    many, one = (plan("Qwen3.5-27B", "3060", context=4096, streams=streams) for streams in (32, 1))
    assert one["predicted"]["decode"] > 1.2 * many["predicted"]["decode"]
    assert [any("lower --streams" in note for note in r["notes"]) for r in (many, one)] == [True, False]
