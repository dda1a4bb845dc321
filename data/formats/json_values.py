"""JSON that is not one object a line: arrays of documents, and objects that are printed over several lines."""

import json
import re
from collections.abc import Iterator
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, Record

NOT_BY_LINE = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{"\]]|\[\s*\[\d|[{\[][ \t]*[\r\n])')
BETWEEN_VALUES = re.compile(r"(?:[ \t\r\n,]|\xef\xbb\xbf)*+")
READ = 2**20
LONGEST_WORD = 16  # an error this near to the end of what was read may be a cut word, such as -Infinity


def json_values(stream: IO[bytes], path: str) -> Iterator[Record]:
    """Each item of an array, and each value outside one. Only one is held at a time."""
    text = _Text(stream)
    in_array = False
    number = 0
    while character := text.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            text.position += 1
            continue
        number += 1
        where = f"{path}, item {number}"
        yield Record(where, "json", text.take_value(where))
    if in_array:
        raise UserError(f"{path} is damaged: it ends inside its array, after item {number}")


class _Text:
    """A window on a file. Latin-1 keeps the bytes as they are, so that bad UTF-8 spoils only its own record."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.position = 0
        self._stream = stream
        self._window = ""
        self._decoder = json.JSONDecoder(strict=False, parse_int=str)

    def next_character(self) -> str:
        """The first of the next value, or a bracket. Empty at the end of the file."""
        while True:
            between = BETWEEN_VALUES.match(self._window, self.position)
            assert between is not None
            self.position = between.end()
            if self.position < len(self._window) or not self._read_more():
                return self._window[self.position : self.position + 1]

    def take_value(self, where: str) -> bytes:
        while True:
            try:
                _, end = self._decoder.raw_decode(self._window, self.position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._window) - error.pos < LONGEST_WORD
                if len(self._window) - self.position > MAX_BYTES:
                    raise UserError(f"{where}: {TOO_LONG}") from None
                if may_be_cut and self._read_more():
                    continue
                raise UserError(f"{where}: not JSON ({error.msg}), so the rest cannot be read; mend it") from None
            except RecursionError:
                raise UserError(f"{where}: is nested too deeply; mend it") from None
            if end < len(self._window) or not self._read_more():  # a number may go on
                value = self._window[self.position : end]
                self.position = end
                return value.encode("latin-1")

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        rest = self._window[self.position :]
        if more := self._stream.read(max(READ, len(rest))):
            self._window = rest + more.decode("latin-1")
            self.position = 0
        return bool(more)
