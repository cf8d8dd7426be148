"""Seeded random set-ups give the same results as Neural Compressor's classes, faults aside."""

import inspect
from itertools import islice
from random import Random

import numpy as np
import pytest
import tensorflow as tf
from neural_compressor.tensorflow.utils import data as theirs

from samefeed.compat import neural_compressor as ours

DTYPES = ["float32", "float16", "uint8", "int8", "int32", "int64", "bool"]
seeds = pytest.mark.parametrize("seed", range(60))


def outline(value, numbers=False):
    """Containers, shapes and dtypes, and with `numbers` also the values."""
    if isinstance(value, dict):
        return [(key, outline(part, numbers)) for key, part in value.items()]
    if isinstance(value, tuple | list):
        return type(value), [outline(part, numbers) for part in value]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.shape, value.dtype, value.tolist() if numbers else None
    return type(value), value


def shape(draw, *leading):
    return (*leading, *(draw.randint(0, 3) for _ in range(draw.randint(0, 3))))


def values(draw, count):
    def one_or_each(choices):
        return draw.choice([draw.choice(choices), draw.choices(choices, k=count)])

    return {
        "low": one_or_each([-128.0, -2.5, 0.0]),
        "high": one_or_each([1.0, 9.5, 127.0]),
        "dtype": one_or_each(DTYPES),
    }


def batching(draw):
    return draw.randint(1, 5), draw.choice(["rollover", "discard"])


@pytest.mark.parametrize("name", ours.__all__)
def test_arguments_have_the_same_names_order_and_defaults(name):
    def positional(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.default) for each in found if each.kind != each.KEYWORD_ONLY]

    assert positional(ours) == positional(theirs)


@seeds
def test_dummy_dataset(seed):
    def observe(module):
        draw = Random(seed)
        rows, count = draw.randint(1, 9), draw.randint(1, 3)
        shapes = [shape(draw, rows) for _ in range(count)]
        given = shapes[0] if count == 1 and draw.random() < 0.7 else shapes
        dataset = module.DummyDataset(given, label=draw.random() < 0.5, **values(draw, count))
        loader = module.BaseDataLoader(dataset, *batching(draw))
        items = [dataset[at] for at in (0, -1, slice(1, None, 2), slice(None, None, -1), slice(0))]
        return outline([len(dataset), list(dataset), items, len(loader), list(loader)])

    assert observe(ours) == observe(theirs)


@seeds
def test_dummy_dataset_v2(seed):
    def observe(module):
        draw = Random(seed)
        counts = draw.randint(1, 3), draw.randint(0, 2)
        # The original fails on a lone label with no axis, and loses one whose first is empty.
        shapes = [shape(draw) for _ in range(counts[0])], [shape(draw, 2) for _ in range(counts[1])]
        inputs, labels = (each[0] if len(each) == 1 and seed % 2 else each for each in shapes)
        labels = None if labels == [] and seed % 2 else labels
        dataset = module.DummyDatasetV2(inputs, labels, **values(draw, sum(counts)))
        loader = module.BaseDataLoader(dataset, *batching(draw))
        return outline([len(dataset), list(islice(dataset, 2)), list(islice(loader, 2))])

    assert observe(ours) == observe(theirs)


def test_strings():
    assert outline(ours.DummyDataset((3, 2), dtype="string")[0]) == outline(
        theirs.DummyDataset((3, 2), dtype="string")[0]
    )


class Stream:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@seeds
def test_a_loader_over_any_dataset(seed):
    draw = Random(seed)
    sample = draw.choice(
        [
            lambda row: (np.full((2, 3), row), row),
            lambda row: {"x": [np.full(2, row), np.float32(row)], "y": {"z": row / 2}},
            lambda row: (np.arange(row % 3), [row, -row]),
            lambda row: row,
        ]
    )
    samples = [sample(row) for row in range(draw.randint(0, 11))]
    dataset, options = draw.choice([samples, Stream(samples)]), batching(draw)
    collate = draw.choice([None, None, tuple])

    def observe(module):
        loader = module.BaseDataLoader(dataset, *options, collate)
        truth = dataset is samples and bool(loader)  # ours reads no stream to find out
        before = [len(loader), truth, loader.drop_last, list(loader)]
        loader.batch(3)
        return outline([before, len(loader), loader.drop_last, list(loader)], numbers=True)

    assert observe(ours) == observe(theirs)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("rows", [0, 6, 7])
def test_samplers_and_fetchers(rows, drop_last):
    samples = [np.full(2, row) for row in range(rows)]

    def observe(module):
        indices = module.BatchSampler(module.SequentialSampler(samples, False), 3, drop_last)
        blanks = module.BatchSampler(module.IterableSampler(samples), 3, drop_last)
        options = samples, module.default_collate, drop_last, False
        by_index = list(map(module.IndexFetcher(*options), indices))
        in_turn = list(map(module.IterableFetcher(*options), blanks))
        return outline([len(indices), len(blanks), list(indices), by_index, in_turn], numbers=True)

    assert observe(ours) == observe(theirs)


def test_tensorflow_tensors_are_not_stacked():
    batch = [tf.constant([1, 2]), tf.constant([3, 4])]
    assert ours.default_collate(batch) is theirs.default_collate(batch) is batch
