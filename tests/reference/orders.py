"""Orders and subsets."""

import numpy as np

from reference.philox import WORD, Stream


def _hash(v, key):
    h = (v ^ key) * np.uint64(0x9E3779B1) & WORD
    return (h ^ (h >> np.uint64(15))) * np.uint64(0x85EBCA6B) & WORD


def permute(x, n, keys):
    """The permutation of `n` rows, at each of `x`. It has a round for each key."""
    keys = np.asarray(keys, np.uint64).ravel()
    k = next(k for k in range(4, 32) if 4**k >= n)
    side = max(16, -(-n // 2**k))
    x = np.array(x, np.uint64)
    walking = np.arange(x.size)
    while walking.size:
        low, high = x[walking] % 2**k, x[walking] >> k
        for i in range(0, len(keys), 2):
            low = (low + (_hash(high, keys[i]) >> (32 - k))) % 2**k
            high = (high + (_hash(low, keys[i + 1]) * side >> 32)) % side
        x[walking] = high * 2**k + low
        walking = walking[x[walking] >= n]
    return x.astype(np.int64)


def shuffle_keys(seed, epoch):
    return Stream(seed, 1).blocks(2 * epoch, 2).ravel()


def window_start(n, size, seed, epoch, step):
    stream_id = int(Stream(seed, 2).draws(64, 2 * epoch, 1)[0])
    return Stream(seed, stream_id).draws(128, step, 1)[0] * (n - size + 1) >> 128


def steps(n, batch_size, *, order="sequential", last="short", world=1):
    """The length of an epoch."""
    size = batch_size * world
    return n // size if last == "drop" and order != "windows" else -(-n // size)


def rows(n, batch_size, step, *, order="sequential", last="short", seed=0, epoch=0, shard=(0, 1)):
    """The rows, out of `n`, that one rank takes in one step."""
    rank, world = shard
    size = batch_size * world
    first, shares = step * size, [batch_size] * world
    if order == "windows":
        first = window_start(n, size, seed, epoch, step)
    elif last == "short" and (left := n - first) < size:
        shares = [left // world + (i < left % world) for i in range(world)]
    positions = (first + sum(shares[:rank]) + np.arange(shares[rank])) % n
    return permute(positions, n, shuffle_keys(seed, epoch)) if order == "shuffle" else positions


class Subset:
    """`size` rows, and a map from their numbers to the numbers that they have in the source."""

    def __init__(self, size, to_source=lambda rows: rows):
        self.size = size
        self.to_source = to_source

    def __getitem__(self, part):
        chosen = range(self.size)[part]
        return Subset(len(chosen), lambda rows: self.to_source(chosen.start + chosen.step * rows))

    def split(self, fraction, seed=0):
        keys = Stream(seed, 3).blocks(0, 2)
        mixed = Subset(self.size, lambda rows: self.to_source(permute(rows, self.size, keys)))
        m = round(float(self.size) * fraction)
        return mixed[:m], mixed[m:]


def blocks_epoch(n, block_rows, span, seed, epoch):
    """Every row of an epoch of `Blocks(block_rows, span)`, in order."""
    stream = Stream(seed, int(Stream(seed, 4).draws(64, 2 * epoch, 1)[0]))
    whole = n // block_rows
    line = permute(np.arange(whole), whole, stream.blocks(0, 2))
    groups = [
        (line[first : first + span, None] * block_rows + np.arange(block_rows)).ravel()
        for first in range(0, max(whole, 1), span)
    ]
    chosen = stream.draws(128, 4, 1)[0] * len(groups) >> 128
    groups[chosen] = np.concatenate([groups[chosen], np.arange(whole * block_rows, n)])
    keys = np.asarray(stream.blocks(2, 2), np.uint64).ravel()
    for g, group in enumerate(groups):
        tweak = _hash(np.uint64(g) & WORD, _hash(np.uint64(g >> 32), keys[0]))
        groups[g] = group[permute(np.arange(len(group)), len(group), keys + tweak & WORD)]
    return np.concatenate(groups)
