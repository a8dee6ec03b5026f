"""Reading text files."""

import io
import json
from pathlib import Path

from sandgym.errors import ConfigError

MAX_TEXT_BYTES = 4 * 2**20


def decode_text(data: bytes, errors: str = "strict", newline: str | None = None) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop any BOM. CRLF and CR become LF, unless `newline` is ""."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors, newline).read()


def read_text(path: Path) -> str:
    """Read a text file as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(2**16)  # asking for the limit at once would allocate all of it
            data += file.read(MAX_TEXT_BYTES) if len(data) == 2**16 else b""
        if len(data) > MAX_TEXT_BYTES:
            raise ConfigError(
                f"{path}: it is over the limit of {MAX_TEXT_BYTES // 2**20} MB for settings and instructions"
            )
        return decode_text(data)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON escapes can produce and which no tokenizer or shell accepts."""
    return text.encode(errors="replace").decode()
