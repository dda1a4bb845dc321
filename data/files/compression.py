"""Compressed files as streams. Each may be several compressed parts, laid end to end."""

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
    suffixes: tuple[str, ...]  # the usual one first
    tar_suffixes: tuple[str, ...]  # which stand for .tar and the usual one
    signature: re.Pattern[bytes]


COMPRESSIONS = {
    "gzip": Compression((".gz",), (".tgz",), re.compile(rb"\x1f\x8b")),
    "zstd": Compression((".zst", ".zstd"), (".tzst",), re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")),
    "bz2": Compression((".bz2",), (".tbz", ".tbz2"), re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)")),
    "xz": Compression((".xz",), (".txz",), re.compile(rb"\xfd7zXZ\x00")),
}
BY_SUFFIX = {suffix: name for name, one in COMPRESSIONS.items() for suffix in one.suffixes + one.tar_suffixes}
TAR_SUFFIXES = {suffix for one in COMPRESSIONS.values() for suffix in one.tar_suffixes}
ERRORS = (lzma.LZMAError, zstd.ZstdError)
BUFFER = 2**16


def decompressed(stored: IO[bytes], compression: str) -> io.BufferedReader:
    """Raises EOFError, OSError or one of `ERRORS` where the data is cut or damaged."""
    import pyarrow

    stream: Any
    if compression == "xz":
        stream = _Xz(stored)
    elif compression == "zstd":  # pyarrow's reader refuses the window of `zstd --long=31`, which large dumps have
        window = zstd.DecompressionParameter.window_log_max
        stream = zstd.ZstdFile(stored, options={window: window.bounds()[1]})
    else:
        stream = pyarrow.CompressedInputStream(stored, compression)
    return io.BufferedReader(stream, BUFFER)


class _Xz(io.RawIOBase):
    """`lzma.open` ends without an error at the padding between two parts, and at a part whose header is damaged."""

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
            elif not self._part.needs_input:
                stored = b""
            elif not (stored := self._stored.read(BUFFER)):
                raise EOFError
            if data := self._part.decompress(stored, len(buffer)):
                buffer[: len(data)] = data
                return len(data)

    def _next_part(self) -> bytes:
        """Its first bytes, or none at the end of the file."""
        start = self._part.unused_data.lstrip(b"\0")
        while not start and (more := self._stored.read(BUFFER)):
            start = more.lstrip(b"\0")
        return start
