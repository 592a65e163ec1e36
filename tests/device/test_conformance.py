"""The outside conformance models meet their tolerance, whole and split, in one prefill and token by token."""

import pytest

from conformance_models import FIRST, MORE, PATHS, ROOT, check_logits
from rowsplit import Engine

UNEVEN = {"tensor": ("@/2", "3,2"), "row": ("@/3", "3,1,2"), "layer": ("@/2", "2,3")}

pytestmark = pytest.mark.skipif(not ROOT, reason="ROWSPLIT_CONFORMANCE is not set")


def test_the_folder_has_models():
    assert "llama" in FIRST and "granite" in MORE


@pytest.mark.parametrize("name", FIRST)
def test_whole(target, name):
    with target.engine(PATHS[name]) as engine:
        check_logits(engine, name)


@pytest.mark.parametrize(
    ("name", "devices", "split", "ratio", "transport"),
    [
        ("llama", "@/2", "tensor", "3,1", "arena"),
        ("qwen2", "@/3", "tensor", "1,3,2", "staged"),
        ("quant-Q8_0", "@/2", "tensor", "1,1", "staged"),
        ("qwen3", "@/4", "tensor", "2,1,0,1", "staged"),
        ("quant-Q4_K_M", "@/2", "tensor", "2,5", "arena"),
        ("qwen3", "@/5", "row", "5,1,3,0,2", "staged"),
        ("qwen3-yarn", "@/2", "layer", "2,3", "arena"),
        ("llama-rope-factors-tied", "@/2,@", "row", "2,1,3", "staged"),
        ("llama", "@/2,@/2", "tensor", "2,1,1,2", "staged"),
    ],
)
def test_split(target, name, devices, split, ratio, transport):
    with target.engine(PATHS[name], devices, split=split, ratio=ratio, transport=transport) as engine:
        assert {session.transport for session in engine.sessions} == {transport}
        check_logits(engine, name)


@pytest.mark.parametrize("name", [name for name in MORE if not name.startswith("quant-")])
def test_further_models_through_the_references(name):
    with Engine(PATHS[name], driver="reference", devices="cpu0") as engine:
        check_logits(engine, name, [None])


def test_one_kv_head_on_four_sessions():
    with Engine(PATHS["deepseek3-moe"], driver="reference", devices="cpu0/4", split="tensor") as engine:
        check_logits(engine, "deepseek3-moe", [None])


@pytest.mark.portability
@pytest.mark.rotated(13)
@pytest.mark.parametrize("split", ["whole", *UNEVEN])
@pytest.mark.parametrize("name", MORE)
def test_further_models(target, name, split):
    devices, ratio = UNEVEN.get(split, ("@", None))
    with target.engine(PATHS[name], devices, split=split if ratio else "auto", ratio=ratio) as engine:
        check_logits(engine, name)
