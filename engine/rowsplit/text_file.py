"""Reads the text files that users write, so that the editor that saved one makes no difference."""

import logging
import re
import sys
from pathlib import Path

from rowsplit.errors import InputError

_log = logging.getLogger(__name__)


def read_text(name: str) -> str:
    """The text of a file, or of stdin for `-`."""
    try:
        return decode_text(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes(), name)
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error.strerror}); give the path of a text file.") from None


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or Windows-1252, as text with no byte order mark and with Unix line ends."""
    if data.isascii():
        return data.decode().replace("\r\n", "\n")
    from ftfy import guess_bytes  # Slow to import.

    try:
        text, encoding = guess_bytes(data)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not text at byte {error.start}; save it as UTF-8.") from None
    if not encoding.startswith("utf"):
        _log.warning("%s is not UTF-8, so it is read as %s.", name, encoding.removeprefix("sloppy-"))
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n")


def toml_text(data: bytes, name: str) -> str:
    """As `decode_text`, and without what a TOML parser would refuse or misread in a file that was typed."""
    text = re.sub(r"\r+\n?", "\n", decode_text(data, name)).replace("\N{NO-BREAK SPACE}", " ")
    # TOML tells [[Device]] from [[device]], and would lose their order.
    return re.sub(r"(?m)^[ \t]*\[\[[\w \t]+\]\]", lambda header: header[0].lower(), text)
