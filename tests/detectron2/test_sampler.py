from itertools import count, islice

import numpy as np
import pytest
import torch
from detectron2.data import build_detection_train_loader
from detectron2.data.samplers import TrainingSampler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from checkrail.detectron2 import PlainIndexSampler, SerializedList
from helpers import refused


@pytest.mark.parametrize("indices", [torch.tensor([2, 0]), np.array([2, 0], np.uint8), [2, 0]])
def test_indices_and_batches_become_python_ints(indices):
    assert repr(list(PlainIndexSampler(indices))) == "[2, 0]"
    assert repr(list(PlainIndexSampler([indices, list(indices)]))) == "[[2, 0], [2, 0]]"


def test_an_endless_sampler_is_read_lazily_and_has_no_length():
    sampler = PlainIndexSampler(map(torch.tensor, count()))
    assert list(islice(sampler, 3)) == [0, 1, 2]
    with pytest.raises(TypeError):
        len(sampler)


def test_length_and_epoch_are_forwarded():
    inner = DistributedSampler(range(10), 2, 0)
    for sampler, length in ((inner, 5), (BatchSampler(inner, 2, False), 3)):
        wrapped = PlainIndexSampler(sampler)
        wrapped.set_epoch(length)
        assert len(wrapped) == inner.epoch == length


@pytest.mark.parametrize("indices", [torch.tensor([1.5]), [True], ["1"]])
def test_what_is_no_index_is_refused(indices):
    with refused("index-type"):
        list(PlainIndexSampler(indices))


def test_it_feeds_torchs_and_detectron2s_loaders():
    records = SerializedList(range(6))
    batches = PlainIndexSampler(torch.arange(6).view(2, 3))
    assert list(DataLoader(records, batch_sampler=batches, collate_fn=list, num_workers=1)) == [
        [0, 1, 2],
        [3, 4, 5],
    ]
    sampler = PlainIndexSampler(TrainingSampler(6, shuffle=False, seed=0))
    loader = build_detection_train_loader(
        records, mapper=None, sampler=sampler, total_batch_size=4, aspect_ratio_grouping=False
    )
    assert list(islice(loader, 2)) == [[0, 1, 2, 3], [4, 5, 0, 1]]
