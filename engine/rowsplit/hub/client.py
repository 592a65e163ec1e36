"""A repository on the Hugging Face hub: its listing, the starts of its files, and downloads.

All files come from the one commit that was listed. Every failure leaves here as an `InputError`. This is
the only importer of huggingface_hub, which is slow to import, so import it only when the hub is needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    validate_repo_id,
)

from rowsplit import progress
from rowsplit.errors import InputError
from rowsplit.gguf.source import Bytes, Source
from rowsplit.hub import model_cache

_TIMEOUT_S = 20
_BUSY = (408, 429, 500, 502, 503, 504)
"""Statuses after which the same request may well succeed. Releases of the client differ in theirs."""
_FIRST_FETCH_BYTES = 128 << 10


class HubUnavailable(InputError):
    """The hub gave no usable answer, so a copy that was downloaded before is the best there is."""


@dataclass(frozen=True)
class Repository:
    """One commit of a repository. It is a `Store`, in which a file's path is ORG/NAME/FILE."""

    name: str
    commit: str
    files: list[str]

    def names(self, folder: Path) -> list[str]:
        paths = (Path(self.name, file) for file in self.files)
        return [path.name for path in paths if path.parent == folder]

    @contextmanager
    def open(self, path: Path) -> Iterator[Source]:
        file = path.relative_to(self.name).as_posix()
        yield _RemoteFile(self.name, path, huggingface_hub.hf_hub_url(self.name, file, revision=self.commit))

    def download(self, files: Sequence[str]) -> list[Path]:
        """The files' local paths, all in one snapshot."""
        caches = _caches()
        for cache in caches:
            paths = [cache / _folder_name(self.name) / "snapshots" / self.commit / file for file in files]
            if all(map(model_cache.is_file, paths)):
                return paths
        cache = caches[0] if model_cache.is_writable(caches[0]) else model_cache.writable_folder("downloads")
        progress.say(f"Downloading {self.name}")
        with _explained(self.name):
            return [
                Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit, cache_dir=cache))
                for file in files
            ]


def list_repository(name: str, *, patient: bool) -> Repository:
    """If `patient`, a busy hub is asked again, which `HfApi.model_info` never does. A dead network is not."""
    with _explained(name):
        validate_repo_id(name)
        response = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{name}",
            retry_on_exceptions=(),
            retry_on_status_codes=_BUSY if patient else (),
            headers=build_hf_headers(),
            timeout=_TIMEOUT_S,
        )
        hf_raise_for_status(response)
        info = huggingface_hub.ModelInfo(**response.json())  # type: ignore[no-untyped-call]
    # The hub answers to any letter case and to former names; its own spelling keeps one copy in the cache.
    return Repository(info.id or name, info.sha or "main", [file.rfilename for file in info.siblings or ()])


def downloaded_snapshots(name: str) -> Iterator[tuple[Path, list[str]]]:
    """Each local snapshot of a repository with its finished files, newest first, whoever downloaded it."""
    wanted = _folder_name(name).lower()
    for cache in _caches():
        try:
            folders = [folder for folder in cache.iterdir() if folder.name.lower() == wanted]
            snapshots = [snapshot for folder in folders for snapshot in folder.glob("snapshots/*")]
            snapshots.sort(key=lambda snapshot: -snapshot.stat().st_mtime)
        except OSError:
            continue
        for snapshot in snapshots:
            files = (path for path in snapshot.rglob("*") if model_cache.is_file(path))
            yield snapshot, [path.relative_to(snapshot).as_posix() for path in files]


def _caches() -> list[Path]:
    return [Path(constants.HF_HUB_CACHE).absolute(), *(root / "downloads" for root in model_cache.roots())]


def _folder_name(name: str) -> str:
    return "--".join(("models", *name.split("/")))


class _RemoteFile:
    """Fetches a file's start in steps that double, so a header costs few requests and few spare bytes."""

    def __init__(self, repo: str, path: Path, url: str) -> None:
        self.path = path
        self._repo = repo
        self._url = url
        self._start = bytearray()
        self.size_bytes = self._fetch(_FIRST_FETCH_BYTES)

    def prefix(self, size_bytes: int) -> Bytes:
        if len(self._start) < min(size_bytes, self.size_bytes):
            self._fetch(min(max(size_bytes, 2 * len(self._start)), self.size_bytes))
        return self._start

    def _fetch(self, end_bytes: int) -> int:
        """Extend the start to `end_bytes`, and return the size of the file."""
        wanted = {"Range": f"bytes={len(self._start)}-{end_bytes - 1}", "Accept-Encoding": "identity"}
        with _explained(self._repo):
            options: dict[str, Any] = {"headers": build_hf_headers() | wanted, "timeout": _TIMEOUT_S}
            with http_stream_backoff("GET", self._url, retry_on_status_codes=_BUSY, **options) as response:
                if response.status_code == 416 and not self._start:
                    return 0
                hf_raise_for_status(response)
                if response.status_code == 206:
                    stated = response.headers.get("Content-Range", "").rpartition("/")[2]
                else:
                    # The server ignores ranges and sends it all, so hang up once there is enough.
                    stated = response.headers.get("Content-Length", "")
                    self._start = bytearray()
                for chunk in response.iter_bytes():
                    self._start += chunk
                    # Not at equality, as a range read to its end leaves the connection fit for reuse.
                    if len(self._start) > end_bytes:
                        break
            size_bytes = int(stated) if stated else huggingface_hub.get_hf_file_metadata(self._url).size
        if size_bytes is None or len(self._start) < min(end_bytes, size_bytes):
            raise HubUnavailable(f"The hub sent a truncated copy of {self.path}; try again.")
        return size_bytes


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise HubUnavailable(
            f"{name} is gated; accept its terms on its hub page, then set HF_TOKEN or run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _not_found(name) from error
    except errors.OfflineModeIsEnabled as error:
        raise HubUnavailable(
            f"{name} is not a path or a downloaded model, and HF_HUB_OFFLINE is set; unset it to download."
        ) from error
    # The client's transport errors have no common base, and differ between its releases.
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 403:
            raise HubUnavailable(
                f"The hub refused your token for {name} (HTTP 403); accept the model's terms on its page, "
                "and allow the token to read gated repositories in the hub's settings."
            ) from error
        if status in (401, 404):
            raise _not_found(name) from error
        if status in _BUSY:
            raise HubUnavailable(
                f"The hub is busy or failing (HTTP {status}), so {name} was not fetched; try again later."
            ) from error
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0].rstrip(".") or repr(error)
        raise HubUnavailable(
            f"{name} is not a path and could not be fetched from the hub ({cause}); "
            "check the name, the network and the free disk space."
        ) from error


def _not_found(name: str) -> HubUnavailable:
    return HubUnavailable(
        f"{name} is not a path, and the hub has no such model or keeps it private; "
        "check the name or set HF_TOKEN."
    )
