"""A text file, compressed or not, as blocks of complete lines."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, Callable, Iterator, NamedTuple

import numpy as np

from binned_monitor.core.errors import MonitorError

# With its last line, a block stays under the power of two at which pandas doubles its buffers.
BLOCK_BYTES = 7 * 2**20
HEAD_BYTES = 2**18
SAMPLE_BYTES = 2**16
MAX_ROW_BYTES = 16 * 2**20
BYTE_ORDER_MARK = "\ufeff"

RestReader = Callable[[bytes, Iterator[bytes]], bytes]


def _open_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it holds {len(names)} files, and should hold one")
    return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


class Block(NamedTuple):
    """Consecutive lines in UTF-8, each of which ends in a line feed."""

    text: bytes
    first_line: int  # the index in the file
    line_count: int
    progress: float


class TextFile(NamedTuple):
    """A file in `encoding`, or in UTF-8 if that is None."""

    path: Path
    encoding: str | None

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[IO[str], IO[bytes]]]:
        """Yield the text with universal newlines, and the file that underlies it."""
        decompress = DECOMPRESSORS.get(self.path.suffix.lower(), lambda file: file)
        try:
            with self.path.open("rb") as raw, io.TextIOWrapper(decompress(raw), self.encoding or "utf-8") as stream:
                yield stream, raw
        except (UnicodeError, LookupError) as error:
            raise MonitorError(
                f"{self.path} is not {self.encoding or 'UTF-8'} text."
                " Name its encoding with --encoding, such as cp1252 or utf-16, or save it as UTF-8."
            ) from error
        # zipfile raises RuntimeError for a password.
        except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise MonitorError(f"{self.path} cannot be read: {error}.") from error

    def read_text(self, size: int = -1) -> str:
        """Return the first `size` characters, or all of them."""
        with self._open_stream() as (stream, _):
            return stream.read(size).lstrip(BYTE_ORDER_MARK)

    def iter_blocks(
        self, size: int | None = None, first_line: int = 0, read_rest: RestReader | None = None
    ) -> Iterator[Block]:
        """Yield blocks of about `size` characters, from the line at the index `first_line`.

        Where a row may span lines, `read_rest` returns the rest of a block's last row from the following lines.
        """
        with self._open_stream() as (stream, raw):
            file_size = max(self.path.stat().st_size, 1)
            lines = map(str.encode, iter(lambda: stream.readline(MAX_ROW_BYTES), ""))
            list(islice(lines, first_line))
            while start := stream.read(min(size or BLOCK_BYTES, BLOCK_BYTES)):
                last_line = next(lines, b"")
                text = start.lstrip(BYTE_ORDER_MARK).encode() + last_line
                text += read_rest(text, lines) if read_rest else b""
                text += b"" if text.endswith(b"\n") else b"\n"
                # Several times as fast as bytes.count.
                line_count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
                if len(last_line) >= MAX_ROW_BYTES:
                    raise self.make_line_error(first_line + line_count - 1, "has over 16 MiB. Look for lost line ends")
                yield Block(text, first_line, line_count, raw.tell() / file_size)
                first_line += line_count

    def make_line_error(self, line_index: int, problem: str) -> MonitorError:
        """Return the error that `problem` holds for the line at `line_index`."""
        return MonitorError(f"{self.path}: line {line_index + 1:,} {problem}.")
