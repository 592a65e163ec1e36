"""How byte-level BPE cuts text into words, for each value of `tokenizer.ggml.pre`.

Invariant: a name gives the words that llama.cpp gives, and an unknown name is never guessed at. DeepSeek's,
GLM's and Kimi's follow their publishers' rules in the few places where llama.cpp departs from them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from rowsplit.errors import InputError


@dataclass(frozen=True)
class PreTokenizer:
    """The regular expressions that cut text into words before BPE merges each word."""

    patterns: tuple[str, ...]
    """Applied in turn. Each cuts the words of the one before into its matches and the gaps between."""
    aliases: tuple[str, ...] = ()
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """The default for a file without `tokenizer.ggml.add_bos_token`."""


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CASED = (
    r"A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    r"\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    r"\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    r"\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    r"\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    r"\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"
    r"\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    r"\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    r"\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    r"\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    r"\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
"""The letters with a case that DeepSeek V2's tokenizer lists."""


def _by_letters(letters: str, digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(suffix: str, digits: str) -> str:
    # llama.cpp tells upper from lower case in ASCII only; every other letter counts as both.
    upper, lower = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"
    words = rf"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def _kimi() -> str:
    """As its publisher has it. llama.cpp comes close with code of its own, which takes no notice of case."""
    upper, lower = (
        rf"(?:(?!\p{{Han}})[{case}\p{{Lm}}\p{{Lo}}\p{{M}}])" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = "|".join(f"{_LEAD}{run}(?:{_SUFFIX})?" for run in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
    return rf"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


PRE_TOKENIZERS: Mapping[str, PreTokenizer] = {
    "gpt-2": PreTokenizer(
        (_GPT2,),
        aliases=("phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4", "mpt", "olmo", "jais", "trillion"),
    ),
    "smollm": PreTokenizer(
        (r"\p{N}", _GPT2), aliases=("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
    ),
    "llama-bpe": PreTokenizer(
        (_by_letters(r"\p{L}", r"\p{N}{1,3}"),),
        aliases=("llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"),
        whole_words=True,
        add_bos=True,
    ),
    "dbrx": PreTokenizer((_by_letters(r"\p{L}", r"\p{N}{1,3}"),), aliases=("smaug-bpe",)),
    "qwen2": PreTokenizer(
        (_by_letters(r"\p{L}", r"\p{N}"),),
        aliases=("deepseek-r1-qwen", "kormo", "megrez", "stablelm2", "hunyuan"),
    ),
    "qwen35": PreTokenizer((_by_letters(r"\p{L}\p{M}", r"\p{N}"),)),
    "gpt-4o": PreTokenizer(
        (_by_case(f"(?:{_SUFFIX})?", r"\p{N}{1,3}"),), aliases=("llama4", "kanana2", "minimax-m2")
    ),
    "tekken": PreTokenizer((_by_case("", r"\p{N}"),), aliases=("pixtral",), whole_words=True, add_bos=True),
    "glm4": PreTokenizer((_by_letters(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-llm": PreTokenizer(
        (
            *(
                r"[\r\n]",
                rf"\s?[{_CASED}]+",
                r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            ),
            *(r"\s+\Z", r"[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}+"),
        )
    ),
    "deepseek-v3": PreTokenizer(
        (
            *(r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+"),
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ),
        aliases=("joyai-llm", "hunyuan-dense"),
    ),
    "kimi-k2": PreTokenizer((_kimi(),)),
    # What llama.cpp applies to files from before the key existed.
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}


def find_pre_tokenizer(name: str | None) -> PreTokenizer:
    """The pre-tokenizer of this name or alias."""
    for known, pre_tokenizer in PRE_TOKENIZERS.items():
        if name == known or name in pre_tokenizer.aliases:
            return pre_tokenizer
    problem = f"Unknown pre-tokenizer {name!r}" if name else "The model does not name its pre-tokenizer"
    raise InputError(
        f"{problem}; choose one of {', '.join(PRE_TOKENIZERS)} or gemma4 "
        "with --pre-tokenizer NAME (pre_tokenizer= in Python)."
    )
