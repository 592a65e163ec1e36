"""From what a user calls a model to a GGUF file, or to its header alone.

A path that exists wins over a hub name. A model that was resolved before resolves again with no network,
no write, and none of the slow imports, so the client and the converter are imported where they are used.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rowsplit.convert.checkpoint import Checkpoint
from rowsplit.errors import InputError
from rowsplit.gguf.header import Header, join_shards, read_header
from rowsplit.gguf.shards import read_shards
from rowsplit.gguf.source import LocalStore
from rowsplit.hub import model_cache, select

if TYPE_CHECKING:
    from rowsplit.hub.client import Repository

_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>.+))?", re.A | re.I
)


@dataclass(frozen=True)
class _HubName:
    repo: str
    tag: str | None

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo


class _Copy(NamedTuple):
    paths: list[Path]
    """A GGUF model's shards, or a checkpoint's folder."""
    settled: bool = True
    """False for a stand-in, where the hub might have led to other files had it answered."""


def resolve_model(model: str | os.PathLike[str], check: Callable[[Header], object] | None = None) -> Path:
    """The GGUF file, downloaded and converted as needed, of a file, a folder, `org/repo` or `org/repo:QUANT`.

    A GGUF file's content is not looked at; `read_header` checks it. `check` is given the header of a model
    that is about to be downloaded, and may refuse it by raising.
    """
    found = _locate(model)
    if isinstance(found, Path):
        return _converted(found) if found.is_dir() else found
    if path := model_cache.recall(str(found)):
        return path
    paths, settled = _download(found, check)
    if paths[0].is_dir():
        paths = [_converted(paths[0])]
    if settled:
        model_cache.remember(str(found), paths)
    return paths[0]


def resolve_source(model: str | os.PathLike[str]) -> Path:
    """Like `resolve_model`, but a checkpoint is left as its folder."""
    found = _locate(model)
    return found if isinstance(found, Path) else _download(found).paths[0]


def resolve_header(model: str | os.PathLike[str]) -> Header:
    """The header of `resolve_model`'s file, with no weight downloaded, converted or read.

    Unless that file is there already, the tensors cannot be mapped, and a checkpoint's header has no
    `tokenizer.*` or `general.sampling.*` keys.
    """
    found = _locate(model)
    if isinstance(found, _HubName):
        source = model_cache.recall(str(found)) or _look_up(found)
        if not isinstance(source, Path | _Copy):
            return _remote_header(source, found.tag)
        found = source if isinstance(source, Path) else source.paths[0]
    if not found.is_dir():
        return read_header(found)
    checkpoint = Checkpoint(LocalStore(), found)
    if path := model_cache.find_conversion(found, checkpoint.files()):
        return read_header(path)
    from rowsplit.convert.converter import preview_checkpoint

    return preview_checkpoint(checkpoint)


def _locate(model: str | os.PathLike[str]) -> Path | _HubName:
    """A GGUF file, a checkpoint's folder, or a hub name."""
    text = os.fspath(model)
    if not text.strip():
        raise InputError("The model's name is empty; give a GGUF file, a folder or a hub name like org/repo.")
    try:
        path = Path(text).expanduser().absolute()
        exists = path.exists()
    except (OSError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "no such user"
        raise InputError(f"{text} cannot be read ({reason}); check the path.") from error
    if exists:
        if path.is_dir():
            return _in_folder(path)
        return path.parent if path.suffix.lower() == ".safetensors" and path.is_file() else path
    name = _HUB_NAME.fullmatch(text)
    # Without a quant, models/x.gguf is far more likely a mistyped path than a repository.
    if name is None or (not name["tag"] and text.lower().endswith((".gguf", ".safetensors"))):
        raise InputError(
            f"{text} does not exist; give a GGUF file, a folder of safetensors, or a hub name like org/repo."
        )
    return _HubName(name["repo"], name["tag"])


def _in_folder(folder: Path) -> Path:
    names = LocalStore().names(folder)
    models = select.gguf_models(names)
    if select.is_checkpoint(names) or not models:
        return folder
    if len(models) > 1:
        offered = ", ".join(model.files[0] for model in models)
        raise InputError(f"{folder} holds several GGUF models; give the path of one of {offered}.")
    return folder / models[0].files[0]


def _converted(folder: Path) -> Path:
    files = Checkpoint(LocalStore(), folder).files()
    if path := model_cache.find_conversion(folder, files):
        return path
    from rowsplit.convert.converter import convert_model

    return model_cache.store_conversion(folder, files, lambda target: convert_model(folder, target))


def _look_up(name: _HubName) -> "_Copy | Repository":
    """A downloaded copy where the hub is not needed or gives no answer; otherwise the hub's listing."""
    from rowsplit.hub import client

    snapshots = list(client.downloaded_snapshots(name.repo))
    # Only an exact quant is settled by local files; of the rest, the hub may have more than is here.
    for snapshot, files in snapshots if name.tag else ():
        with suppress(InputError):
            exact = select.named_exactly(select.gguf_models(files, name.tag), name.tag or "")
            return _Copy([snapshot / file for file in select.choose(name.repo, exact, name.tag).files])
    stand_in = _stand_in(name, snapshots)
    try:
        return client.list_repository(name.repo, patient=stand_in is None)
    except client.HubUnavailable:
        if stand_in is None:
            raise
        return stand_in


def _stand_in(name: _HubName, snapshots: list[tuple[Path, list[str]]]) -> _Copy | None:
    """The newest downloaded copy that would do if the hub gave no answer."""
    for snapshot, files in snapshots:
        with suppress(InputError):
            if _wants_checkpoint(files, name.tag) and Checkpoint(LocalStore(), snapshot).files():
                return _Copy([snapshot], settled=False)
            model = select.choose(name.repo, select.gguf_models(files, name.tag), name.tag)
            return _Copy([snapshot / file for file in model.files], settled=False)
    return None


def _download(name: _HubName, check: Callable[[Header], object] | None = None) -> _Copy:
    repo = _look_up(name)
    if isinstance(repo, _Copy):
        return repo
    # Whatever the headers show to be of no use is refused here, before gigabytes are spent on it.
    header = _remote_header(repo, name.tag)
    if check is not None:
        check(header)
    if _wants_checkpoint(repo.files, name.tag):
        return _Copy([repo.download(Checkpoint(repo, Path(repo.name)).files())[0].parent])
    return _Copy(
        repo.download(select.choose(repo.name, select.gguf_models(repo.files, name.tag), name.tag).files)
    )


def _remote_header(repo: "Repository", tag: str | None) -> Header:
    if _wants_checkpoint(repo.files, tag):
        from rowsplit.convert.converter import preview_checkpoint

        return preview_checkpoint(Checkpoint(repo, Path(repo.name)))
    model = select.choose(repo.name, select.gguf_models(repo.files, tag), tag)
    return join_shards(read_shards(repo, Path(repo.name, model.files[0])))


def _wants_checkpoint(files: list[str], tag: str | None) -> bool:
    """An adapter counts too, so that it is refused for what it is."""
    return not tag and (
        select.is_checkpoint(files) or ("adapter_config.json" in files and not select.gguf_models(files))
    )
