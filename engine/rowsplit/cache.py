"""Where rowsplit keeps what it can make again. Anything in there may be deleted while nothing runs."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """`ROWSPLIT_CACHE`, or the user's cache folder. It may not exist yet, and may be read-only."""
    chosen = os.environ.get("ROWSPLIT_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("rowsplit")


def make_writable(folder: Path) -> None:
    """Make a folder, or raise OSError if it takes no file. Only a real write tells, on some file systems."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
