"""Chooses one model among the files of a repository or a folder, by their names alone.

Where the names leave a real choice, the user is asked to make it.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from rowsplit.errors import InputError
from rowsplit.gguf.shards import SHARD_NAME

DEFAULT_QUANTS = (
    "Q4_K_M",
    "Q4_K_S",
    "Q4_0",
    "MXFP4",
    "Q5_K_M",
    "Q5_K_S",
    "Q6_K",
    "Q8_0",
    "BF16",
    "F16",
    "F32",
)
HEADS_FOLDER = "MTP"
"""Where some publishers keep a model's prediction heads, under any name."""
_QUANT = re.compile(
    r"(?<![A-Z0-9])"
    r"((?:UD-)?(?:[IT]?Q[1-8](?:_[A-Z0-9]{1,3}){0,3}|(?:MX|NV)FP4(?:_MOE)?|BF16|FP?16|FP?32))"
    r"(?![A-Z0-9])"
)
_COMPANION = re.compile(r"^\.|mmproj|^(mtp|eagle3|dflash|dspark)-|^imatrix|\.imatrix\.gguf$", re.I)


@dataclass(frozen=True)
class GgufModel:
    """The files of one model in a listing."""

    stem: str
    """The path without its shard numbers and suffix."""
    shard_count: int
    files: tuple[str, ...]
    """In order; fewer than `shard_count` where some are missing."""

    @property
    def quant(self) -> str:
        """The last one that the path names, so that a file's name overrides its folder's."""
        found = _QUANT.findall(self.stem.upper())
        return _canonical(found[-1]) if found else ""


def is_checkpoint(files: Iterable[str]) -> bool:
    names = {name.lower() for name in files if "/" not in name}
    return "config.json" in names and any(name.endswith(".safetensors") for name in names)


def _is_companion(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(_COMPANION.search(path.name)) or path.parent.name.upper() == HEADS_FOLDER


def _is_named(name: str, tag: str) -> bool:
    return _is_companion(tag) or PurePosixPath(name).name.lower() == tag.lower()


def gguf_models(files: Iterable[str], tag: str | None = None) -> list[GgufModel]:
    """Companions, such as projectors and drafts, count only if there is nothing else or `tag` names one."""
    names = sorted((name for name in files if name.lower().endswith(".gguf")), key=str.lower)
    main = [name for name in names if not _is_companion(name) or (tag and _is_named(name, tag))]
    groups: dict[tuple[str, int], list[str]] = {}
    for name in main or names:
        shard = SHARD_NAME.fullmatch(name)
        stem, count = (shard["stem"], int(shard["count"])) if shard else (name[: -len(".gguf")], 1)
        groups.setdefault((stem.lower(), count), []).append(name)
    return [GgufModel(group[0][: len(stem)], count, tuple(group)) for (stem, count), group in groups.items()]


def named_exactly(models: list[GgufModel], tag: str) -> list[GgufModel]:
    """Those that `tag` names by file, or else by quant."""
    wanted = tag.lower()
    by_file = [
        model
        for model in models
        if any(
            wanted in (name.lower(), PurePosixPath(name).name.lower()) for name in (model.stem, *model.files)
        )
    ]
    return by_file or [model for model in models if model.quant == _canonical(tag)]


def choose(repo: str, models: list[GgufModel], tag: str | None) -> GgufModel:
    if not models:
        remedy = (
            f"leave out :{tag}, or name a GGUF repository" if tag else "name a repository that has either"
        )
        raise InputError(f"{repo} has no GGUF files{'' if tag else ' and no safetensors model'}; {remedy}.")
    if tag:
        found = named_exactly(models, tag) or _having(models, lambda quant: quant == f"UD-{_canonical(tag)}")
    else:
        names = (f"{prefix}{quant}" for quant in DEFAULT_QUANTS for prefix in ("", "UD-"))
        ranked = (_having(models, name.__eq__) for name in names)
        found = next(filter(None, ranked), models)
    if not found:
        offered = ", ".join(sorted({model.quant or model.files[0] for model in models}))
        raise InputError(f"{repo} has no quant {tag}; choose from {offered}.")
    # Some publishers offer one model both whole and in shards.
    if len({model.stem.lower() for model in found}) > 1:
        offered = ", ".join(model.files[0] for model in found)
        raise InputError(f"{repo} has several models that fit; name one as {repo}:FILE, from {offered}.")
    model = min(found, key=lambda each: (len(each.files) < each.shard_count, each.shard_count))
    if len(model.files) < model.shard_count:
        present = {int(shard["number"]) for name in model.files if (shard := SHARD_NAME.fullmatch(name))}
        absent = min(set(range(1, model.shard_count + 1)) - present)
        raise InputError(
            f"{repo} is missing the shard {model.stem}-{absent:05}-of-{model.shard_count:05}.gguf; "
            "choose another quant."
        )
    return model


def _having(models: list[GgufModel], fits: Callable[[str], bool]) -> list[GgufModel]:
    return [model for model in models if fits(model.quant)]


def _canonical(quant: str) -> str:
    return re.sub(r"^FP|_MOE$", lambda match: "F" if match[0] == "FP" else "", quant.upper())
