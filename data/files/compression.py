"""Read a compressed file as a stream. A file may be several compressed parts, one after another."""

import io
import lzma
import re
import sys
from typing import IO, Any, NamedTuple

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class Compression(NamedTuple):
    suffixes: tuple[str, ...]  # the usual one comes first
    tar_suffixes: tuple[str, ...]  # short forms, such as .tgz for .tar.gz
    signature: re.Pattern[bytes]  # the file's first bytes


COMPRESSIONS = {
    "gzip": Compression((".gz",), (".tgz",), re.compile(rb"\x1f\x8b")),
    "zstd": Compression((".zst", ".zstd"), (".tzst",), re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")),
    "bz2": Compression((".bz2",), (".tbz", ".tbz2"), re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)")),
    "xz": Compression((".xz",), (".txz",), re.compile(rb"\xfd7zXZ\x00")),
}
BY_SUFFIX = {suffix: name for name, known in COMPRESSIONS.items() for suffix in known.suffixes + known.tar_suffixes}
TAR_SUFFIXES = {suffix for known in COMPRESSIONS.values() for suffix in known.tar_suffixes}
ERRORS = (lzma.LZMAError, zstd.ZstdError)
BUFFER = 2**16


def decompressed(stored: IO[bytes], compression: str) -> io.BufferedReader:
    """Reading the result raises EOFError, OSError or one of `ERRORS` where the data is truncated or damaged."""
    import pyarrow

    stream: Any
    if compression == "xz":
        stream = _XzReader(stored)
    elif compression == "zstd":
        # Large dumps are made with `zstd --long=31`, which needs more memory than pyarrow's reader allows.
        memory_limit = zstd.DecompressionParameter.window_log_max
        _, highest = memory_limit.bounds()
        stream = zstd.ZstdFile(stored, options={memory_limit: highest})
    else:
        stream = pyarrow.CompressedInputStream(stored, compression)
    return io.BufferedReader(stream, BUFFER)


class _XzReader(io.RawIOBase):
    """Replaces `lzma.open`, which stops silently at padding between two parts, and at a part with a damaged header."""

    def __init__(self, stored: IO[bytes]) -> None:
        self._stored = stored
        self._part = lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._part.eof:
                stored = self._next_part()
                if not stored:
                    return 0
                self._part = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._part.needs_input:
                stored = self._stored.read(BUFFER)
                if not stored:
                    raise EOFError
            else:
                stored = b""
            data = self._part.decompress(stored, len(buffer))
            if data:
                buffer[: len(data)] = data
                return len(data)

    def _next_part(self) -> bytes:
        """Skip the padding and return the next part's first bytes, or no bytes at the end of the file."""
        start = self._part.unused_data.lstrip(b"\0")
        while not start:
            more = self._stored.read(BUFFER)
            if not more:
                break
            start = more.lstrip(b"\0")
        return start
