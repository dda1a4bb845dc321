"""Permutations that a key decides. Saved cursors point into them, so they must never change, as a library's might."""

import hashlib
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np

STAGES = 6


def shuffled(index: int, count: int, key: str) -> int:
    """Return entry `index` of the permutation of range(count) that `key` picks, in constant time and memory.

    A Feistel network permutes the numbers below the next power of four. It is applied until it lands below `count`.
    """
    bits = _half_width(count)
    while True:
        index = _feistel(index, bits, lambda stage, half: _mix(key, stage, half, bits))
        if index < count:
            return index


def permutation(count: int, key: str) -> list[int]:
    """Return all of `shuffled`'s entries at once, which is quicker with a table of its hashes."""
    if count < 2:
        return list(range(count))
    bits = _half_width(count)
    tables = _tables(key, bits)
    image = _feistel(np.arange(4**bits), bits, lambda stage, half: tables[stage][half]).tolist()
    entries = []
    for index in image[:count]:
        while index >= count:
            index = image[index]
        entries.append(index)
    return entries


def sorted_by_hash(count: int, key: str) -> list[int]:
    """Return a different permutation, which is far quicker to make but cannot give one entry alone."""
    hashes = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")
    return hashes.argsort(kind="stable").tolist()


def _half_width(count: int) -> int:
    """Return the bits in each half of an index."""
    return ((count - 1).bit_length() + 1) // 2


def _feistel(index: Any, bits: int, mix: Callable[[int, Any], Any]) -> Any:
    """`index` is an int or an array of them."""
    left = index >> bits
    right = _low_bits(index, bits)
    for stage in range(STAGES):
        left, right = right, left ^ mix(stage, right)
    return (left << bits) | right


def _low_bits(value: Any, bits: int) -> Any:
    return value & (2**bits - 1)


@lru_cache(8192)  # a lane asks for one entry after another of the same permutation
def _mix(key: str, stage: int, half: int, bits: int) -> int:
    digest = hashlib.blake2b(f"{key}/{stage}/{half}".encode(), digest_size=8).digest()
    return _low_bits(int.from_bytes(digest), bits)


def _tables(key: str, bits: int) -> np.ndarray:
    """Tabulate `_mix` for every stage and half. Copying a hash of the key is quicker than starting one."""
    of_key = hashlib.blake2b(f"{key}/".encode(), digest_size=8)
    digests = []
    for ending in _endings(bits):
        hashed = of_key.copy()
        hashed.update(ending)
        digests.append(hashed.digest())
    hashes = np.frombuffer(b"".join(digests), ">i8").reshape(STAGES, -1)
    return _low_bits(hashes, bits)


@cache
def _endings(bits: int) -> list[bytes]:
    return [f"{stage}/{half}".encode() for stage, half in product(range(STAGES), range(2**bits))]
