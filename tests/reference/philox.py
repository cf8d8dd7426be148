"""Blocks and draws."""

import hashlib

import numpy as np

WORD = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)


def philox(counter, key):
    """Philox4x32-10. The four counter words and two key words broadcast; the last axis is new."""
    x0, x1, x2, x3, k0, k1 = (np.asarray(word, np.uint64) for word in (*counter, *key))
    for _ in range(10):
        left, right = np.uint64(0xCD9E8D57) * x2, np.uint64(0xD2511F53) * x0
        x0, x1, x2, x3 = (
            (left >> HALF) ^ x1 ^ k0,
            left & WORD,
            (right >> HALF) ^ x3 ^ k1,
            right & WORD,
        )
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & WORD, (k1 + np.uint64(0xBB67AE85)) & WORD
    return np.stack([x0, x1, x2, x3], axis=-1).astype("<u4")


def counter_giving(words, key):
    """Philox backwards: the counter at which it gives these four words."""
    x0, x1, x2, x3 = words
    for i in reversed(range(10)):
        k0, k1 = (key[0] + i * 0x9E3779B9) % 2**32, (key[1] + i * 0xBB67AE85) % 2**32
        was2 = x1 * pow(0xCD9E8D57, -1, 2**32) % 2**32
        was0 = x3 * pow(0xD2511F53, -1, 2**32) % 2**32
        was1 = x0 ^ k0 ^ (0xCD9E8D57 * was2 >> 32)
        was3 = x2 ^ k1 ^ (0xD2511F53 * was0 >> 32)
        x0, x1, x2, x3 = was0, was1, was2, was3
    return x0, x1, x2, x3


def field_id(name):
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


class Stream:
    """The bytes that one seed and one stream id give."""

    def __init__(self, seed, stream_id):
        self.seed = seed
        self.id = stream_id

    def blocks(self, first, count):
        """`count` rows of four words."""
        assert 0 <= first <= first + count <= 2**64
        block = np.uint64(first) + np.arange(count, dtype=np.uint64)
        counter = (block & WORD, block >> HALF, self.id % 2**32, self.id >> 32)
        return philox(counter, (self.seed % 2**32, self.seed >> 32))

    def draws(self, width, first, count):
        """Draws of `width` bits: uint64, or Python integers if they are wider."""
        size = width // 8
        block, skipped = divmod(first * size, 16)
        end = skipped + count * size
        data = self.blocks(block, -(-end // 16)).tobytes()[skipped:end]
        if width <= 64:
            return np.frombuffer(data, f"<u{size}").astype(np.uint64)
        low, high = np.frombuffer(data, "<u8").astype(object).reshape(count, 2).T
        return low + (high << 64)
