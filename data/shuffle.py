import hashlib

ROUNDS = 6


def shuffled(index: int, count: int, key: str) -> int:
    """Entry `index` of the permutation of range(count) that `key` picks, in constant time and memory.

    A Feistel network on the next power of four, applied until it lands below `count`. Saved cursors point into
    these permutations, so the function must never change; a library's generator gives no such promise.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(ROUNDS):
            digest = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & mask)
        if (index := left << bits | right) < count:
            return index
