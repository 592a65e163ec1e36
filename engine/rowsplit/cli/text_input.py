"""What `run` and `serve` share to get at text: the flags of the template and tokenizer, and a file reader."""

import codecs
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from rowsplit.errors import InputError

ChatTemplateFlag = Annotated[
    str | None,
    Option("--chat-template", "--chat-template-file", metavar="FILE", help="Use this Jinja template."),
]
PreTokenizerFlag = Annotated[
    str | None, Option("--pre-tokenizer", metavar="NAME", help="Use this pre-tokenizer.")
]


def read_text(name: str) -> str:
    """A file's text, the same whichever byte order mark and line ends its editor wrote."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error.strerror}); give the path of a text file.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text at byte {error.start}; save it as UTF-8.") from None
