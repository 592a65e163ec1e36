"""Every pre-tokenizer name and every scheme gives the ids of llama.cpp."""

import json
import os
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import regex

import tiny_vocabularies as tiny
from rowsplit.text.pretokenizers import PRE_TOKENIZERS
from rowsplit.text.tokenizer import Tokenizer

TEXT = tiny.varied_text()
MARKERS = {"controls": ["<|user|>", "<|endoftext|>"], "added": ["<think>", "k>>", "<think>>>>"]}
MARKED_TEXT = "a<|user|> \n b <think> c<think>>d<think>>>><|endoftext|> e</s> f<unk> <|user|><|user|>\n"


@pytest.fixture(scope="module")
def llama_tokenize():
    if not (program := shutil.which("llama-tokenize")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama-tokenize is not on PATH")
    return program


def write_gguf(path, metadata):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if isinstance(value, list | np.ndarray):
            writer.add_array(key, value.tolist() if isinstance(value, np.ndarray) else value)
        else:
            {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_agree(program, path, text, special=False):
    command = [program, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    command += [] if special else ["--no-parse-special"]
    theirs = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    tokenizer = Tokenizer.load(path)
    ours = [tokenizer.bos_id] * tokenizer.add_bos + tokenizer.encode(text, special=special)
    assert list(map(tokenizer.token_bytes, ours)) == list(map(tokenizer.token_bytes, theirs))
    assert ours == theirs


# llama.cpp departs from the publishers on wide spaces, on the tilde, and on Kimi's case and runs of spaces.
COMPARABLE = {
    "deepseek-llm": re.sub(r"[^\S\x00-\x7f]", " ", TEXT),
    "deepseek-v3": TEXT.replace("~", "^"),
    "kimi-k2": " ".join(regex.sub(r"[\p{Lu}\p{Lt}\p{M}]", "", TEXT).split()),
}


@pytest.mark.parametrize("name", [name for name in PRE_TOKENIZERS if name != "glm4"])
def test_pre_tokenizer(llama_tokenize, tmp_path, name):
    text = COMPARABLE.get(name, TEXT)
    assert_agree(llama_tokenize, write_gguf(tmp_path / "v.gguf", tiny.byte_level(name, text)), text)


def test_the_name_in_deepseek_v4_files_has_the_rules_of_v3():
    v4, v3 = (Tokenizer(tiny.byte_level(name, TEXT)) for name in ("joyai-llm", "deepseek-v3"))
    assert v4.encode(TEXT) == v3.encode(TEXT)


def test_glm4_has_the_rules_of_llama_3():
    """Only recent builds of llama.cpp take a word of its vocabulary whole, as its publisher does."""
    glm, llama = (Tokenizer(tiny.byte_level(name, TEXT)) for name in ("glm4", "llama-bpe"))
    assert glm.encode(TEXT) == llama.encode(TEXT) and not glm.add_bos


def test_kimi_cuts_at_a_change_of_case_and_around_han():
    (pattern,) = PRE_TOKENIZERS["kimi-k2"].patterns
    assert regex.findall(pattern, "getHTTPUrl's中文x 1234") == [
        "get",
        "HTTPUrl's",
        "中文",
        "x",
        " ",
        "123",
        "4",
    ]


# Pixtral has Mistral's tokenizer, which some builds of llama.cpp take for Llama 3's.
ALIASES = {alias: name for name, pre in PRE_TOKENIZERS.items() for alias in pre.aliases if alias != "pixtral"}


@pytest.mark.parametrize("alias", ALIASES)
def test_alias(llama_tokenize, tmp_path, alias):
    text = COMPARABLE.get(ALIASES[alias], TEXT)[:500]
    assert_agree(llama_tokenize, write_gguf(tmp_path / "v.gguf", tiny.byte_level(alias, text)), text)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda text, **keys: tiny.byte_level("qwen2", text[:500], **keys), "qwen"),
        (tiny.sentencepiece, "llama"),
        (tiny.sentencepiece, "Phi-3 mini"),
        (lambda text, **keys: tiny.sentencepiece(text, add_space_prefix=False, **keys), "gemma 3"),
        (tiny.gemma4, "gemma 4"),
    ],
)
def test_scheme_with_markers(llama_tokenize, tmp_path, build, name):
    path = write_gguf(tmp_path / "v.gguf", build(TEXT, **MARKERS) | {"general.name": name})
    text = MARKED_TEXT + TEXT + "a\n\n\n\n\nb\n\n\n\n\n\n"
    assert_agree(llama_tokenize, path, text)
    assert_agree(llama_tokenize, path, f"{text}<s> g", special=True)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_published_vocabulary(llama_tokenize, name):
    assert_agree(llama_tokenize, tiny.conformance_folder("tokenizers") / f"{name}.gguf", TEXT)
