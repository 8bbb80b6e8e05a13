"""A file's bytes as text. The file may be gzipped or zipped, and is UTF-8 unless a byte-order mark says otherwise."""

import gzip
import io
import json
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from minillm.errors import MinillmError

MAX_FILE_SIZE = 250_000_000  # in bytes as stored, and in characters once unpacked
SURROGATE = re.compile("[\ud800-\udfff]")
_OTHER_FORMATS = "save a workbook as CSV UTF-8, and Parquet or Arrow as JSON lines"


def line_error(path: Path, line: int, cause: object) -> MinillmError:
    return MinillmError(f"{path}, line {line}: {cause}")


def as_typed(text: str) -> str:
    """Replace no-break spaces and join accents to their letters. Copying text adds both, and they change tokens."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def read_text(path: Path) -> str:
    """Read a whole text file, unless it is over the size limit."""
    reader = _read_pieces(path)
    pieces: list[str] = []
    size = 0
    # A plain file's size is known before it is read.
    stored = path.stat().st_size if path.is_file() else 0
    while max(size, stored) <= MAX_FILE_SIZE:
        if (piece := next(reader, None)) is None:
            return "".join(pieces)
        pieces.append(piece)
        size += len(piece)
    raise MinillmError(f"{path} is over the limit of {MAX_FILE_SIZE / 1e6:,.0f} MB")


def read_prose(path: Path) -> Iterator[str]:
    """Yield a file, or all the .txt files under a folder, in pieces, so that the caller reads no more than it needs."""
    files = [path]
    if path.is_dir():
        found = (file for file in path.rglob("*.[tT][xX][tT]") if file.is_file())
        files = sorted(file for file in found if not any(part[0] == "." for part in file.relative_to(path).parts))
        if not files:
            raise MinillmError(f"{path} holds no .txt file")
    for file in files:
        yield from map(as_typed, _read_pieces(file))
        yield "\n\n"


def _read_pieces(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw, _unpacked(path, raw) as data:
            encoding = json.detect_encoding(data.peek(4)[:4])
            # What cannot be decoded becomes a surrogate, so that its line can be named.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            with io.TextIOWrapper(data, encoding, errors) as file:
                line = 1
                while piece := file.read(4096):
                    _check_decoded(path, line, piece)
                    yield piece
                    line += piece.count("\n")
    except (EOFError, UnicodeError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error):
        raise MinillmError(f"{path} is cut short or damaged") from None
    except OSError as error:
        raise MinillmError(f"cannot read {path}: {error.strerror}") from None


def _unpacked(path: Path, raw: io.BufferedReader) -> Any:
    """Browsers unpack a download and keep its name, so the content decides how the file is packed."""
    if raw.peek(4).startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if not raw.peek(4).startswith(b"PK\x03\x04"):
        return raw
    archive = zipfile.ZipFile(raw)
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):  # Office and OpenDocument files are zips.
        raise MinillmError(f"{path} is not a text file: {_OTHER_FORMATS}")
    # macOS adds hidden files to every zip.
    names = [name for name in archive.namelist() if name[-1:] != "/" and PurePosixPath(name).name[:1] != "."]
    if len(names) != 1:
        raise MinillmError(f"{path} holds {len(names)} files, not one: unpack it, and give the file that you mean")
    try:
        return archive.open(names[0])
    except RuntimeError:
        raise MinillmError(f"{path} has a password or an unusual compression: unpack it first") from None


def _check_decoded(path: Path, first_line: int, piece: str) -> None:
    if (offset := piece.find("\0")) >= 0:
        cause = f"a NUL character, so this is not plain text: delete it, or {_OTHER_FORMATS}"
    elif found := SURROGATE.search(piece):
        offset = found.start()
        last_words = piece[:offset].rpartition("\n")[2][-20:]
        where = f" after {last_words!r}" if last_words else ""
        cause = f'the text{where} is not UTF-8: save the file as UTF-8, which Excel calls "CSV UTF-8"'
    else:
        return
    raise line_error(path, first_line + piece.count("\n", 0, offset), cause)
