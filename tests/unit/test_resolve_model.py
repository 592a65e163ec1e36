import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from huggingface_hub import constants

from mock_hub import running_hub
from rowsplit.gguf.header import read_header
from rowsplit.hub import model_cache
from rowsplit.hub.fetch import fetch_model
from rowsplit.hub.resolve import resolve_header, resolve_model
from rowsplit.hub.select import choose, gguf_models
from rowsplit.quant.formats import FORMATS
from weight_files import (
    CONFIG,
    checkpoint_files,
    checkpoint_tensors,
    gguf_bytes,
    refusal,
    shard_files,
    write_files,
)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Every test has empty caches and can reach only the mock."""
    monkeypatch.setenv("ROWSPLIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(write_files(tmp_path / "tmp", {})))
    with running_hub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server


def named(name):
    return gguf_bytes({"general.architecture": "llama", "general.name": name}, {"a": np.ones(4, "f4")})


def layout(header):
    return {name: (info.type_name, info.shape, info.size_bytes) for name, info in header.tensors.items()}


SHARDS = shard_files("Q8_0/m-Q8_0", [{}, {"a": np.ones(4, "f4")}, {"b": np.ones(8, "f4")}])
QUANTS = {"m.Q4_K_M.gguf": named("four"), "m.Q2_K.gguf": named("two"), **SHARDS}


def test_paths(tmp_path, monkeypatch, hub):
    folder = write_files(tmp_path / "org" / "repo", {"M 模型.GGUF": named("m"), "mmproj-f16.gguf": b""})
    monkeypatch.chdir(tmp_path)
    assert resolve_model("org/repo") == resolve_model(folder / "M 模型.GGUF") == folder / "M 模型.GGUF"
    write_files(folder, {"other.gguf": b""})
    assert "other.gguf" in refusal(resolve_model, folder)
    for absent in ("org/absent.gguf", "./org/absent", "absent", "/absent/model", "a\0b"):
        assert "does not exist" in refusal(resolve_model, absent)
    assert "empty" in refusal(resolve_model, "")
    assert not hub.requests


def test_a_checkpoint_is_converted_once_and_again_when_it_changes(tmp_path, capsys, monkeypatch):
    folder = write_files(tmp_path / "tiny", checkpoint_files())
    first = resolve_model(folder)
    assert first.is_relative_to(tmp_path / "cache") and "Converting tiny" in capsys.readouterr().err
    assert read_header(first).metadata["rowsplit.conversion_version"] == model_cache.CONVERSION_VERSION
    assert resolve_model(folder / "model.safetensors") == resolve_header(folder).path == first
    assert capsys.readouterr() == ("", "")

    (first.parent / "killed.gguf.0.partial").touch()
    write_files(folder, {"config.json": CONFIG | {"rope_theta": 5}})
    second = resolve_model(folder)
    assert read_header(second).metadata["llama.rope.freq_base"] == 5
    assert list(first.parent.iterdir()) == [second]
    monkeypatch.setattr(model_cache, "CONVERSION_VERSION", model_cache.CONVERSION_VERSION + 1)
    assert resolve_model(folder) != second


def test_processes_that_race_share_one_conversion(tmp_path):
    folder = write_files(tmp_path / "tiny", checkpoint_files(tensors=checkpoint_tensors(vocab=50_000)))
    program = (
        "import sys, rowsplit.convert.converter; from rowsplit.hub.resolve import resolve_model; "
        "print(flush=True); sys.stdin.read(); print(resolve_model(sys.argv[1]))"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    racers = [subprocess.Popen([sys.executable, "-c", program, folder], text=True, **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
        racer.stdin = None
    paths, notes = zip(*(racer.communicate() for racer in racers), strict=True)
    assert set(paths) == {f"{resolve_model(folder)}\n"}
    assert "".join(notes).count("Converting") == 1


def test_unwritable_caches_give_way_to_a_private_folder(tmp_path, monkeypatch, hub):
    # Permissions do not stop root, but a file in place of a folder stops everyone.
    write_files(tmp_path, {"cache": b"", "hub": b""})
    hub.add("org/tiny", checkpoint_files())
    path = resolve_model("org/tiny")
    spare = tmp_path / "tmp" / f"rowsplit-cache-{os.getuid()}"
    assert path.is_relative_to(spare)
    hub.requests.clear()
    assert resolve_model("org/tiny") == path and not hub.requests
    spare.chmod(0o777)
    assert "set ROWSPLIT_CACHE" in refusal(resolve_model, "org/tiny")


def test_a_filled_cache_is_only_read_and_can_be_moved(tmp_path, monkeypatch, hub):
    hub.add("org/tiny", checkpoint_files(shards=2) | {"consolidated.safetensors": b"x", "README.md": b"x"})
    resolve_model("org/tiny")
    assert not any("consolidated" in path or "README" in path for path in hub.requests)
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setenv("ROWSPLIT_CACHE", str(moved))
    hub.requests.clear()
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    assert read_header(resolve_model("ORG/Tiny")).metadata["general.name"] == "tiny"
    assert before == {path: path.stat().st_mtime_ns for path in moved.rglob("*")} and not hub.requests


def test_only_the_chosen_quant_is_downloaded(hub, capsys):
    hub.add("Org/Many", QUANTS)
    assert list(read_header(resolve_model("org/many:q8_0")).tensors) == ["a", "b"]
    assert not any("Q4" in path or "Q2" in path for path in hub.requests)
    assert read_header(resolve_model("hf.co/Org/Many")).metadata["general.name"] == "four"
    assert capsys.readouterr().out == ""
    assert "choose from Q2_K, Q4_K_M, Q8_0" in refusal(resolve_model, "Org/Many:Q5_K")


def test_a_deleted_shard_is_fetched_again(hub):
    hub.add("org/many", QUANTS)
    path = resolve_model("org/many:Q8_0")
    path.with_name("m-Q8_0-00003-of-00003.gguf").unlink()
    assert "b" in read_header(resolve_model("org/many:Q8_0")).tensors


def test_what_other_programs_downloaded_is_used(tmp_path, monkeypatch, hub):
    hub.add("org/many", QUANTS)
    hub.add("org/tiny", checkpoint_files())
    quant, _ = resolve_model("org/many:Q2_K"), resolve_model("org/tiny")
    shutil.rmtree(tmp_path / "cache")
    hub.requests.clear()
    assert resolve_model("org/many:Q2_K") == quant and not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_header(resolve_model("org/tiny")).architecture == "llama"
    assert resolve_model("org/many") == quant
    assert "HF_HUB_OFFLINE" in refusal(resolve_model, "org/many:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert resolve_model("org/many").name == "m.Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (None, "no such model"),
        ((403, "GatedRepo"), "gated"),
        ((403, ""), "read gated repositories"),
        ((500, ""), "HTTP 500"),
    ],
)
def test_the_hubs_failures_are_explained(hub, monkeypatch, failure, words):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.failure = failure
    for function in (resolve_model, resolve_header):
        message = refusal(function, "org/absent")
        assert "org/absent" in message and words in message


def test_a_header_is_asked_for_again_while_the_hub_is_busy(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.add("org/many", QUANTS)
    hub.hiccups = [429, 503]
    assert resolve_header("org/many").metadata["general.name"] == "four" and not hub.hiccups
    hub.hiccups = [503] * 20
    message = refusal(resolve_header, "org/many")
    assert "try again later" in message and "disk" not in message


def test_a_listing_is_asked_for_again_unless_a_copy_would_do(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.add("org/many", QUANTS)
    hub.listing_hiccups = [429, 503]
    downloaded = resolve_model("org/many:Q2_K")
    assert not hub.listing_hiccups
    hub.listing_hiccups = [429, 429]
    assert resolve_model("org/many") == downloaded and hub.listing_hiccups == [429]
    hub.listing_hiccups = [429] * 20
    assert "try again later" in refusal(resolve_model, "org/many:Q8_0")


def test_a_hub_that_is_down_is_explained_at_once(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited for a dead network"))
    hub.shutdown()
    hub.server_close()
    assert "the network" in refusal(resolve_model, "org/tiny")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (checkpoint_files() | {"config.json": CONFIG | {"model_type": "bert"}}, "'bert'"),
        ({"adapter_config.json": {}, "adapter_model.safetensors": b"x"}, "LoRA adapter"),
        (checkpoint_files() | {"config.json": CONFIG | {"model_type": "mamba"}}, "no GGUF file of it either"),
        (checkpoint_files() | {"config.json": CONFIG | {"model_type": "phi3"}}, "give a GGUF file of it"),
        ({"pytorch_model.bin": b"x"}, "no GGUF files"),
        ({"mmproj-F16.gguf": gguf_bytes({"general.architecture": "clip"})}, "vision projector"),
        ({"m.gguf": named("m")[:-1]}, "truncated"),
        ({"m.gguf": b""}, "empty"),
        ({"m.gguf": gguf_bytes({"general.architecture": "mamba"})}, "'mamba'"),
    ],
)
def test_a_repository_of_no_use_is_refused_before_any_download(tmp_path, hub, files, words):
    hub.add("org/odd", files)
    assert words in refusal(fetch_model, "org/odd")
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_dry_run_fetches_only_the_headers_of_a_gguf_model(tmp_path, hub, ranges):
    words = [f"word {number}" for number in range(40_000)]
    parts = [{"a": np.ones(1 << 21, "f4")}, {"b": np.ones((2, 1 << 20), "f4")}]
    hub.add("org/big", shard_files("sub folder/m-F32", parts, {"words": words}))
    hub.ranges = ranges
    header = resolve_header("org/big")
    assert header.metadata["words"] == words
    assert not (tmp_path / "hub").exists() and not (tmp_path / "cache").exists()
    if ranges:
        assert hub.sent_bytes < 2 << 20 and len(hub.requests) <= 7
    assert layout(header) == layout(read_header(resolve_model("org/big")))


def test_a_dry_run_of_a_checkpoint_gives_the_header_of_its_conversion(tmp_path, hub):
    files = checkpoint_files(tensors=checkpoint_tensors(vocab=20_000), shards=2)
    hub.add("org/tiny", files)
    previews = [resolve_header("org/tiny"), resolve_header(write_files(tmp_path / "tiny", files))]
    assert hub.sent_bytes < 300_000 and not (tmp_path / "cache").exists()
    real = read_header(resolve_model("org/tiny"))
    for preview in previews:
        assert layout(preview) == layout(real)
        assert preview.metadata == {k: v for k, v in real.metadata.items() if not k.startswith("tokenizer.")}


NAMES = [
    "Qwen3-4B-BF16.gguf",
    "Qwen3-4B-fp16.gguf",
    "Qwen3-4B-IQ4_XS.gguf",
    "Qwen3-4B-Q2_K.gguf",
    "Qwen3-4B-Q2_K_L.gguf",
    "Qwen3-4B-Q4_0.gguf",
    "Qwen3-4B-Q4_0_4_8.gguf",
    "Qwen3-4B-q4_k_m.gguf",
    "Qwen3-4B-q4_k_m-00001-of-00002.gguf",
    "Qwen3-4B-q4_k_m-00002-of-00002.gguf",
    "Qwen3-4B-UD-Q4_K_XL.gguf",
    "Q6_K/model-00001-of-00001.gguf",
    "Q5_0/model-00001-of-00002.gguf",
    "base-Q8_0.gguf",
    "chat-Q8_0.gguf",
    "mmproj-F16.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "Qwen3-4B-q4_k_m.gguf"),
        ("F16", "Qwen3-4B-fp16.gguf"),
        ("bf16", "Qwen3-4B-BF16.gguf"),
        ("iq4_xs", "Qwen3-4B-IQ4_XS.gguf"),
        ("Q2_K", "Qwen3-4B-Q2_K.gguf"),
        ("Q4_0", "Qwen3-4B-Q4_0.gguf"),
        ("Q4_K_XL", "Qwen3-4B-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "Qwen3-4B-UD-Q4_K_XL.gguf"),
        ("Q6_K", "Q6_K/model-00001-of-00001.gguf"),
        ("chat-q8_0.gguf", "chat-Q8_0.gguf"),
    ],
)
def test_a_tag_picks_its_own_quant(tag, file):
    assert choose("org/repo", gguf_models(NAMES), tag).files == (file,)


@pytest.mark.parametrize(
    ("tag", "words"), [("Q8_0", "base-Q8_0.gguf, chat-Q8_0.gguf"), ("Q5_0", "model-00002-of-00002.gguf")]
)
def test_a_tag_that_gives_no_one_whole_model_is_refused(tag, words):
    assert words in refusal(choose, "org/repo", gguf_models(NAMES), tag)


def test_a_draft_is_never_taken_for_the_model():
    models = gguf_models(
        ["gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf", "dflash-gpt-oss-Q4_K_M.gguf"]
    )
    assert choose("org/repo", models, None).files == ("gpt-oss-20b-MXFP4.gguf",)
    assert "has no quant Q8_0; choose from MXFP4" in refusal(choose, "org/repo", models, "Q8_0")


def test_files_in_a_folder_of_heads_count_only_by_name():
    head, whole = "MTP/m-Q8_0-MTP.gguf", "m-MTP-UD-Q4_K_XL.gguf"

    def chosen(tag, *more):
        return choose("org/repo", gguf_models([head, whole, *more], tag), tag).files

    assert chosen(None) == (whole,) and chosen("Q8_0", "m-Q8_0.gguf") == ("m-Q8_0.gguf",)
    assert chosen(head) == chosen("m-q8_0-mtp.gguf") == (head,)
    assert chosen("Q8_0", "m-Q8_0.gguf", "MTP/Q8_0.gguf") == ("m-Q8_0.gguf",)


@pytest.mark.parametrize("quant", [name for name in FORMATS if name != "Q8_0"])
def test_every_weight_type_is_a_tag(quant):
    models = gguf_models([f"m-{quant}.gguf", "m-Q8_0.gguf"])
    assert choose("org/repo", models, quant).files == (f"m-{quant}.gguf",)


def test_a_head_is_downloaded_by_its_name_and_lies_beside_the_model(hub):
    hub.add("org/repo", {"m-Q8_0.gguf": named("m"), "mtp-m-Q8_0.gguf": named("head")})
    assert resolve_model("org/repo:mtp-m-Q8_0.gguf") == resolve_model("org/repo:Q8_0").with_name(
        "mtp-m-Q8_0.gguf"
    )


def test_a_dynamic_quant_ranks_just_after_the_plain_one():
    names = ["m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"]
    assert [choose("org/repo", gguf_models(names[:n]), None).files[0] for n in (1, 2, 3)] == names
