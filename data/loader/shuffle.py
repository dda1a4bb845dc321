"""Permutations by key. Saved cursors point into them, so they must never change; no library promises that."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

ROUNDS = 6


def shuffled(index: int, count: int, key: str) -> int:
    """Entry `index` of the permutation of range(count) that `key` picks, in constant time and memory.

    A Feistel network on the next power of four, applied until it lands below `count`.
    """
    bits = _half_width(count)
    while True:
        index = _network(index, bits, lambda turn, half: _mix(key, turn, half, bits))
        if index < count:
            return index


def permutation(count: int, key: str) -> list[int]:
    """All of `shuffled`'s entries at once, from a table of its hashes."""
    if count < 2:
        return list(range(count))
    bits, entries = _half_width(count), []
    tables = _tables(key, bits)
    image = _network(np.arange(1 << 2 * bits), bits, lambda turn, half: tables[turn][half]).tolist()
    for index in image[:count]:
        while index >= count:
            index = image[index]
        entries.append(index)
    return entries


def sorted_by_hash(count: int, key: str) -> list[int]:
    """Another permutation, far quicker to make whole, of which no entry can be had alone."""
    hashes = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")
    return hashes.argsort(kind="stable").tolist()


def _half_width(count: int) -> int:
    return ((count - 1).bit_length() + 1) // 2


def _network(index: Any, bits: int, mix: Callable[[int, Any], Any]) -> Any:
    left, right = index >> bits, index & (1 << bits) - 1
    for turn in range(ROUNDS):
        left, right = right, left ^ mix(turn, right)
    return left << bits | right


def _mix(key: str, turn: int, half: int, bits: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{key}/{turn}/{half}".encode(), digest_size=8).digest()) & (1 << bits) - 1


def _tables(key: str, bits: int) -> np.ndarray:
    """`_mix` of every turn and half. Copying a hash of the key is quicker than starting one."""
    of_key = hashlib.blake2b(f"{key}/".encode(), digest_size=8)
    digests = []
    for ending in _endings(bits):
        hashed = of_key.copy()
        hashed.update(ending)
        digests.append(hashed.digest())
    return np.frombuffer(b"".join(digests), ">i8").reshape(ROUNDS, -1) & (1 << bits) - 1


@cache
def _endings(bits: int) -> list[bytes]:
    return [f"{turn}/{half}".encode() for turn in range(ROUNDS) for half in range(1 << bits)]
