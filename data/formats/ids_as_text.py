"""Recognise and parse token ids that were printed as text: `[1, 2]`, `[1 2]`, `tensor([1, 2])`, or the bare numbers."""

import re

import numpy as np

from longcarry.configs.errors import UserError

PRINTED = re.compile(r"\s*+(?:(?:tensor|array)\()?(?P<numbers>(?:[\s\d,()\[\]]++|\.\.\.)++)(?:\w+=[^)]*+\)\s*+)?", re.A)
NUMBER = re.compile(r"\d+")
ANOTHER_LIST = re.compile(r"[\])][\s,]*+[\[(]")
FEWEST_IN_BRACKETS = 3  # fewer numbers are more likely prose: a citation, a date
FEWEST_BARE = 8


def refuse_ids_as_text(text: str, where: str) -> None:
    """Check a file's first document. A list of numbers later in the file is taken to be ordinary text."""
    found = PRINTED.fullmatch(text)
    if not found:
        return
    fewest = FEWEST_IN_BRACKETS if "[" in text else FEWEST_BARE
    if len(NUMBER.split(found["numbers"], maxsplit=fewest)) > fewest:
        raise UserError(
            f"{where}: looks like printed token ids, {text.strip()[:30]!r}. Pass --ids to read it as token ids, "
            "or --no-ids to read it as text; in a source, set `ids` to true or false"
        )


def parse_ids(text: str) -> np.ndarray:
    """Parse one list of ids. The message of a ValueError is written to follow the name of the record."""
    if not text:
        return np.empty(0, np.int64)
    found = PRINTED.fullmatch(text)
    if not found and not text.isspace():
        raise ValueError("holds text, where token ids are expected")
    numbers = found["numbers"] if found else ""
    if "..." in numbers:
        raise ValueError("has lost ids to a `...` when it was printed; print the whole list, as `tolist()` gives it")
    ids = NUMBER.findall(numbers)
    bare_lines = 0 if "[" in numbers else len(numbers.strip().splitlines())
    has_a_list_a_line = 1 < bare_lines < len(ids)
    if ANOTHER_LIST.search(numbers) or has_a_list_a_line:
        raise ValueError("holds several lists of ids; for a file with one on each line, pass --format lines")
    try:
        return np.array(ids, np.int64)
    except OverflowError:
        raise ValueError("holds a number that is too large for a token id") from None
