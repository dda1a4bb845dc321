"""Read JSON that is not one object a line: an array of documents, or objects that take several lines each."""

import json
import re
from collections.abc import Iterator
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, Record

# The first bytes of a file that needs this reader, because it is not JSON Lines.
NOT_BY_LINE = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{"\]]|\[\s*\[\d|[{\[][ \t]*[\r\n])')
BETWEEN_VALUES = re.compile(r"(?:[ \t\r\n,]|\xef\xbb\xbf)*+")
READ = 2**20
LONGEST_WORD = 16  # an error this near to the buffer's end may only be a truncated word, such as -Infinity


def json_values(stream: IO[bytes], path: str) -> Iterator[Record]:
    """Yield each item of an array, and each value outside one. Only one is in memory at a time."""
    scanner = _Scanner(stream)
    in_array = False
    number = 0
    while character := scanner.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            scanner.position += 1
            continue
        number += 1
        where = f"{path}, item {number}"
        yield Record(where, "json", scanner.take_value(where))
    if in_array:
        raise UserError(f"{path} is damaged: it ends inside its array, after item {number}")


class _Scanner:
    """Finds where values begin and end. It decodes as Latin-1, so that bad UTF-8 spoils only its own record."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.position = 0
        self._stream = stream
        self._buffer = ""
        self._decoder = json.JSONDecoder(strict=False, parse_int=str)

    def next_character(self) -> str:
        """Skip to the next value or bracket, and return its first character, or nothing at the end of the file."""
        while True:
            between = BETWEEN_VALUES.match(self._buffer, self.position)
            assert between is not None
            self.position = between.end()
            if self.position < len(self._buffer) or not self._read_more():
                return self._buffer[self.position : self.position + 1]

    def take_value(self, where: str) -> bytes:
        while True:
            try:
                _, end = self._decoder.raw_decode(self._buffer, self.position)
            except json.JSONDecodeError as error:
                may_be_partial = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < LONGEST_WORD
                if len(self._buffer) - self.position > MAX_BYTES:
                    raise UserError(f"{where}: {TOO_LONG}") from None
                if may_be_partial and self._read_more():
                    continue
                raise UserError(f"{where}: not JSON ({error.msg}), so the rest cannot be read; mend it") from None
            except RecursionError:
                raise UserError(f"{where}: is nested too deeply; mend it") from None
            if end < len(self._buffer) or not self._read_more():  # a number may continue past the buffer
                value = self._buffer[self.position : end]
                self.position = end
                return value.encode("latin-1")

    def _read_more(self) -> bool:
        """Double the buffer, so that a long value is parsed only a few times."""
        rest = self._buffer[self.position :]
        more = self._stream.read(max(READ, len(rest)))
        if more:
            self._buffer = rest + more.decode("latin-1")
            self.position = 0
        return bool(more)
