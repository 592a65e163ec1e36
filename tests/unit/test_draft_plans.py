"""Which drafter a model gets, and what the dry run says of it."""

from dataclasses import replace

import pytest

from described_hardware import CPU, card
from family_models import PUBLISHED, TINY, assistant_of, write_family
from rowsplit.cli.plan import dry_run, report_lines
from rowsplit.device import Survey
from rowsplit.gguf.header import read_header
from rowsplit.hub.fetch import fetch_draft
from rowsplit.models.draft import build_with_draft
from rowsplit.options import Options
from rowsplit.planning.buffer_sizes import BufferSizes
from rowsplit.planning.candidates import Offer
from rowsplit.planning.cost import CostModel
from rowsplit.planning.planner import accepted
from rowsplit.planning.rig import read_rig
from rowsplit.planning.search import Search
from tiny_model import write_model
from weight_files import refusal

QWEN, GEMMA = TINY["qwen35moe"], TINY["gemma4"]
ASSISTANT = assistant_of(GEMMA, embed=64, heads=2)


@pytest.fixture
def write(tmp_path):
    return lambda name, shape, **more: write_family(tmp_path / f"{name}.gguf", shape, weights=False, **more)


def built(path, **options):
    header, options = read_header(path), Options(**options)
    return build_with_draft(header, fetch_draft(header, options), options)


def head_files(model):
    tensors = (getattr(value.source, "tensor", None) for node in model.graph.nodes for value in node.held)
    return {tensor.path.name for tensor in tensors if tensor and "nextn" in tensor.name}


def test_auto_takes_a_head_in_the_file_or_the_likeliest_that_fits_beside_it(write, tmp_path):
    whole, plain = write("whole", replace(QWEN, mtp="too")), write("Qwen-b", QWEN)
    assert built(whole).head == "layer" and built(plain).head is None
    assert built(whole, draft="ngram").head is built(whole, draft="none").head is None
    (tmp_path / "mtp-Qwen-b-broken.gguf").write_bytes(b"GGUF")
    write("mtp-Qwen-b", replace(QWEN, mtp="only", embed=256))
    assert built(plain).head is None
    for name in ("mtp-Qwen-a-Q8_0", "mtp-Qwen-b-Q8_0"):
        write(name, replace(QWEN, mtp="only"))
    assert head_files(built(plain)) == {"mtp-Qwen-b-Q8_0.gguf"} and head_files(built(whole)) == {"whole.gguf"}
    assert built(write("gemma", GEMMA), draft=write("assistant", ASSISTANT)).head == "assistant"


def test_a_head_in_the_folder_of_heads_may_have_any_name(write, tmp_path):
    (tmp_path / "MTP").mkdir()
    write("MTP/Qwen-Q8_0-MTP", replace(QWEN, mtp="only"))
    assert head_files(built(write("Qwen", QWEN))) == {"Qwen-Q8_0-MTP.gguf"}


def test_a_head_that_cannot_run_is_passed_over_unless_it_was_asked_for(write):
    stripped = write("stripped", QWEN, keys={"block_count": 5, "nextn_predict_layers": 1})
    gemma, _ = write("gemma", GEMMA), write("mtp-gemma", ASSISTANT, keys={"feed_forward_length": 7})
    for path, words in ((stripped, "no multi-token prediction head"), (gemma, "ffn_gate")):
        assert built(path).head is None and words in refusal(lambda path=path: built(path, draft="mtp"))


@pytest.mark.parametrize("name", ["deepseek4", "qwen4exp", "gemma3"])
def test_a_family_whose_heads_do_not_run_is_not_told_to_fetch_one(write, name):
    words = refusal(lambda: built(write(name, TINY[name]), draft="mtp"))
    assert f"no multi-token prediction head for the architecture {name}" in words and ".gguf" not in words


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (ASSISTANT, "architecture gemma4"),
        (replace(QWEN, mtp="only", embed=256), "width 256"),
        (replace(QWEN, mtp="only", layers=8), "layer count 8"),
        (replace(QWEN, mtp="only", vocab=999), "vocabulary 999"),
        (replace(QWEN, vocab=999), "999 tokens"),
    ],
)
def test_a_drafter_of_another_model_is_refused_with_the_reason(write, head, words):
    assert words in refusal(lambda: built(write("model", QWEN), draft=write("other", head)))


def test_a_draft_model_that_spells_a_token_otherwise_is_refused(tmp_path):
    header = read_header(write_model(tmp_path / "m.gguf", weights=False))
    tokens = [*header.metadata["tokenizer.ggml.tokens"][:-1], "other"]
    draft = replace(header, metadata={**header.metadata, "tokenizer.ggml.tokens": tokens})
    assert f"token {len(tokens) - 1} is 'other'" in refusal(
        build_with_draft, header, draft, Options(draft="m")
    )


@pytest.mark.parametrize("devices", ["gpu0", "gpu0+gpu1+cpu0", "gpu0,cpu0/2"])
@pytest.mark.parametrize("drafter", ["layer", "assistant", "model"])
def test_the_plan_counts_every_byte_of_a_drafter(write, drafter, devices):
    shape, other = {
        "layer": (QWEN, replace(QWEN, mtp="only")),
        "assistant": (GEMMA, ASSISTANT),
        "model": (GEMMA, QWEN),
    }[drafter]
    model, described = built(write("model", shape), draft=write("other", other)), read_rig("desktop")
    offer = Offer(Options(devices, "tensor", step_tokens=64, context=512), Survey(described.devices))
    choice = Search(model, offer, described.profile, CostModel(model.graph)).choose()
    programs = accepted(choice).lowered.programs
    assert choice.fit.sizes(choice.fit.limits) == [BufferSizes.of(program) for program in programs]


def test_a_head_shares_the_tables_changes_no_prediction_and_gives_way_where_it_does_not_fit(write, rig):
    path = write("9b", replace(PUBLISHED["Qwen3.5-9B"], mtp="too", layers=8, vocab=32000), mix="Q4_K_M")

    def report(draft, **options):
        return dry_run(built(path, draft=draft), Options("cpu0", context=512, **options), rig(card(), CPU))

    plain, drafted = report("ngram"), report("auto")
    added = drafted["sessions"][0]["weight_bytes"] - plain["sessions"][0]["weight_bytes"]
    assert added == pytest.approx(drafted["draft"]["weight_bytes"], rel=0.001) and 1e8 < added < 1.6e8
    assert drafted["predicted"]["decode"] == pytest.approx(plain["predicted"]["decode"], rel=0.001)
    assert any("own head" in line for line in report_lines({"model": "m", **drafted}))
    memory = f"cpu0={plain['memory'][0]['need_bytes'] + added // 2}"
    assert report("auto", memory=memory)["fits"] and not report("auto", memory=memory)["draft"]
    assert not report("mtp", memory=memory)["fits"]
