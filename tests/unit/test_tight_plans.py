"""Plans of published shapes on machines that barely hold them, where first estimates mislead."""

from dataclasses import replace
from functools import cache

import pytest

from family_models import PUBLISHED, write_family
from rowsplit.cli.plan import dry_run
from rowsplit.errors import InputError
from rowsplit.gguf.header import read_header
from rowsplit.models.draft import build_with_draft
from rowsplit.options import Options


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    @cache
    def header(name, has_head):
        path = tmp_path_factory.mktemp("shape") / "m.gguf"
        shape = replace(PUBLISHED[name], mtp="too") if has_head else PUBLISHED[name]
        return read_header(write_family(path, shape, "Q4_K_M", weights=False))

    def plan(name, rig, has_head=False, **given):
        options = Options(**given)
        return dry_run(build_with_draft(header(name, has_head), None, options), options, rig)

    return plan


def request_seconds(report):
    long_prompt = report["offload"] and report["offload"]["prefill_by_tokens"].get("2048")
    return 2048 / (long_prompt or report["predicted"]["prefill"]) + 512 / report["predicted"]["decode"]


def test_a_split_that_fits_only_with_short_steps_gives_way_to_a_faster_one(plan):
    auto, by_layers = (
        plan("Qwen3-Next-80B-A3B", "3090+3060,ram=21G", context=32768, split=split)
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
        assert plan("GLM-4.5-Air", "3090+3060,ram=38G", context=4096, split=split)["fits"]


@pytest.mark.parametrize(
    ("name", "rig"), [("GLM-4.5-Air", "3090+3060,ram=38G"), ("Qwen3.5-35B-A3B", "3060+4060,ram=7G")]
)
def test_ram_that_cannot_hold_all_experts_goes_to_the_gpu_that_needs_it(plan, name, rig):
    report = plan(name, rig, context=4096)
    assert report["fits"] and [session["name"] for session in report["sessions"]] == ["gpu0", "gpu1"]
    assert all(use["need_bytes"] <= use["size_bytes"] - use["margin_bytes"] for use in report["memory"])


def test_a_short_default_context_is_that_of_the_split_which_holds_most(plan):
    report = plan("gemma-4-31B", "3060,ram=10.3G")
    assert report["fits"] and report["context"] == report["largest_context"] // 256 * 256 > 1024


def test_the_plan_says_when_the_state_of_streams_shortens_the_context(plan):
    many, few = (plan("Qwen3.5-35B-A3B", "4060,ram=18G", streams=streams) for streams in (32, 4))
    assert many["context"] < 4096 <= few["context"]
    assert any("and the context, so lower --streams" in note for note in many["notes"])


def test_a_refusal_names_about_the_longest_context_that_fits_with_any_split(plan):
    refused = plan("GLM-4.5-Air", "3090,ram=50G", context=32768)
    largest = refused["largest_context"]
    assert largest > 16384 and f"--context {largest} would fit" in refused["refusal"]
    assert plan("GLM-4.5-Air", "3090,ram=50G", context=largest)["fits"]


def test_a_cache_of_experts_that_does_not_fit_is_refused(plan):
    assert "lower --expert-cache" in plan("GLM-4.7-Flash", "3060", expert_cache="12G")["refusal"]
    assert plan("GLM-4.7-Flash", "3060", expert_cache="2G")["offload"]["expert_cache_bytes"] == 2 << 30


def test_the_plan_says_when_the_state_of_streams_displaces_weights(plan):
    many, one = (plan("Qwen3.5-27B", "3060", context=4096, streams=streams) for streams in (32, 1))
    assert one["predicted"]["decode"] > 1.2 * many["predicted"]["decode"]
    assert [any("lower --streams" in note for note in r["notes"]) for r in (many, one)] == [True, False]


def test_a_split_that_proves_slower_than_its_estimate_gives_way(plan):
    auto, forced = (
        plan("Qwen3.5-35B-A3B", "3090", has_head=True, context=32768, cpu_moe=flag) for flag in (False, True)
    )
    assert request_seconds(auto) <= 1.01 * request_seconds(forced)


def test_a_card_that_cannot_cache_does_not_slow_one_that_can(plan):
    both, alone = (
        plan("GLM-4.5-Air", f"{cards},ram=96G", context=4096) for cards in ("3090+7900xtx", "3090")
    )
    assert request_seconds(both) <= request_seconds(alone)
    assert not any("does not fit" in note for note in both["notes"])


def test_only_the_card_that_cannot_cache_is_said_not_to(plan):
    notes = plan("GLM-4.5-Air", "3090+7900xtx", context=4096, split="layer")["notes"]
    assert any(note.startswith("kernels on gpu1 cannot") for note in notes)


def test_the_plan_warns_of_experts_with_neither_a_cache_nor_a_cpu(plan):
    alone, helped = (plan("GLM-4.7-Flash", "b580", context=4096, devices=d) for d in ("gpu0", None))
    assert [any("fetches all experts" in note for note in r["notes"]) for r in (alone, helped)] == [
        True,
        False,
    ]


def test_a_head_that_nobody_asked_for_does_not_cost_a_useful_context(plan):
    report = plan("Qwen3.5-27B", "4060,ram=18G", has_head=True)
    assert report["context"] >= 4096 and report["draft"] is None


def test_a_fixed_cache_keeps_its_size_beside_dense_matrices(plan):
    offload = plan("Qwen3-VL-30B-A3B", "3060", context=16384, expert_cache="9G")["offload"]
    assert offload["dense_bytes"] and offload["expert_cache_bytes"] == 9 << 30


def test_a_cache_that_holds_no_expert_is_refused(plan):
    with pytest.raises(InputError, match="--expert-cache is 4 B, and one expert takes"):
        plan("GLM-4.7-Flash", "3060", expert_cache="4")


def test_deterministic_answers_put_no_cpu_in_a_group_with_a_gpu(plan):
    sessions = plan("Qwen3.5-27B", "4060,ram=18G", deterministic=True)["sessions"]
    assert len({session["group"] for session in sessions}) == len(sessions)


def test_deterministic_answers_take_tensor_mode_only_by_name_and_say_when_they_are_of_one_split(plan):
    def outcome(rig="2x3090", **options):
        report = plan("gemma-3-27b", rig, context=4096, **options)
        limits = [note.split(",")[0] for note in report["notes"] if "only of this very split" in note]
        return report["split"] == "tensor", limits

    assert outcome() == (True, []) and outcome(deterministic=True) == (False, [])
    assert outcome(deterministic=True, split="tensor") == (True, ["in tensor mode"])
    assert outcome(deterministic=True, split="tensor", devices="gpu0,gpu1") == (False, [])
    assert outcome("3060+4060", deterministic=True) == (False, ["on unlike devices"])


def test_notes_name_only_causes_and_remedies_that_hold(plan):
    def notes(name, rig, **options):
        return " ".join(plan(name, rig, context=4096, **options)["notes"])

    cached, short = (notes("Qwen3-VL-30B-A3B", rig, n_cpu_moe=22) for rig in ("3090", "b580"))
    assert "as asked: the experts of 22 layers" in cached and "name only GPUs" in cached
    assert "as asked and for lack of room on gpu0" in short and "name only GPUs" not in short
    assert "spill" not in notes("MiniMax-M2", "strix-halo")


@pytest.mark.parametrize("split", ["auto", "tensor"])
def test_peer_transport_needs_no_list_of_devices(plan, split):
    report = plan("gemma-3-27b", "2x3060", transport="peer", split=split, context=4096)
    assert report["fits"] and [session["name"] for session in report["sessions"]] == ["gpu0", "gpu1"]


def test_nvlink_is_of_no_use_through_the_host_or_beyond_a_pair(plan):
    def prefill(rig, **options):
        return plan("gemma-3-27b", rig, split="tensor", context=4096, **options)["predicted"]["prefill"]

    assert prefill("2x3090,nvlink", transport="host") == pytest.approx(prefill("2x3090"), rel=0.02)
    assert prefill("2x3090,nvlink") > prefill("2x3090") and prefill("4x3090,nvlink") == prefill("4x3090")


def test_a_rig_says_that_it_takes_no_driver(plan):
    assert (
        "--driver changes nothing, as a rig names its own" in plan("phi-2", "3090", driver="opencl")["notes"]
    )


def test_a_named_mode_prefers_layers_on_the_cpu_to_fetching_all_experts_for_each_token(plan):
    report = plan("GLM-4.7-Flash", "b580", context=4096, split="row", deterministic=True)
    assert report["fits"] and report["offload"] is None
