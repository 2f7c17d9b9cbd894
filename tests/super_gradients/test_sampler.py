import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from super_gradients.dataset_interfaces import HasClassesInformation
from super_gradients.training import dataloaders
from super_gradients.training.datasets.samplers import ClassBalancedSampler
from super_gradients.training.datasets.samplers.class_balanced_sampler import ClassBalancer
from torch.utils.data import ConcatDataset, Subset

import sample_data
from checkrail.super_gradients import CheckedYoloDataset, RepeatFactorSampler
from checkrail.super_gradients.balance.factors import draw, expected_draws
from helpers import ranks, refused


class Counts(HasClassesInformation):
    def __init__(self, table):
        self.table = np.asarray(table)

    def __len__(self):
        return len(self.table)

    def get_sample_classes_information(self, index):
        return self.table[index]

    def get_dataset_classes_information(self):
        return self.table


def one_rare_image(boxes=100, absent=0):
    table = np.zeros((100, 2 + absent), int)
    table[:, 0], table[0, 1] = 1, boxes
    return Counts(table)


@pytest.mark.parametrize(
    ("mode", "factor"), [("image", 10**0.5), ("instance", 1), ("irfs", (0.1 / 0.005**0.5) ** 0.5)]
)
def test_the_factor_of_100_boxes_in_one_of_100_images(mode, factor):
    factors = RepeatFactorSampler(
        one_rare_image(), oversample_threshold=0.1, mode=mode
    ).repeat_factors
    assert factors.tolist() == pytest.approx([factor] + [1] * 99)


def test_instance_mode_has_stocks_factors():
    data = Counts(np.random.default_rng(0).poisson([3, 0.5, 0.1, 0.05], (200, 4)))
    ours = RepeatFactorSampler(data, None, 0.8, 0.7, mode="instance").repeat_factors
    assert ours == pytest.approx(ClassBalancer.get_sample_repeat_factors(data, 0.8, 0.7), rel=1e-6)


def test_an_epoch_shows_every_image_where_stock_shows_two_thirds():
    torch.manual_seed(0)
    assert len(set(ClassBalancedSampler(one_rare_image()))) < 75
    order = list(RepeatFactorSampler(one_rare_image()))
    assert set(order) == set(range(100))
    assert {type(index) for index in order} == {int}


def test_absent_classes_do_not_turn_balancing_off():
    data = one_rare_image(boxes=1, absent=9)
    assert max(ClassBalancer.get_sample_repeat_factors(data)) == 1
    assert RepeatFactorSampler(data).repeat_factors[0] == pytest.approx(50.5**0.5)


@pytest.mark.parametrize("aggressiveness", [3, 12, 500])
def test_runaway_factors_are_capped_relative_to_the_least(aggressiveness, caplog):
    sampler = RepeatFactorSampler(one_rare_image(boxes=1), None, 2.5, aggressiveness)
    assert Counter(sampler) == dict.fromkeys(range(100), 1) | {0: 10}
    assert "capped 1 images at 10 repeats" in caplog.text


def test_fractional_factors_hold_on_average_in_epochs_of_one_length():
    table = np.eye(4, dtype=int)[[0] * 30 + [1] * 6 + [2] * 3 + [3]]
    sampler = RepeatFactorSampler(Counts(table), oversample_threshold=0.3)
    epochs = np.array([np.bincount(list(sampler)) for _ in range(400)])
    assert set(epochs.sum(1)) == {len(sampler)}
    assert epochs.mean(0) == pytest.approx(sampler.repeat_factors, rel=0.06)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.integers(1, 2000))
def test_draws_are_in_proportion_to_the_factors_at_any_length(sizes, length):
    table = np.eye(len(sizes), dtype=int).repeat(sizes, axis=0)
    sampler = RepeatFactorSampler(Counts(table), oversample_threshold=0.5, num_samples=length)
    factors, draws = sampler.repeat_factors, np.bincount(list(sampler), minlength=len(table))
    shows_all = length >= factors.sum() / factors.min()
    assert draws.sum() == length
    assert draws.min() >= shows_all
    assert np.abs(draws - length * factors / factors.sum()).max() < 1.5


@pytest.mark.parametrize(("length", "rare"), [(100, 7), (103, 7), (1061, 71)])
def test_a_short_epoch_keeps_the_balance_and_later_ones_show_the_rest(length, rare, caplog):
    sampler = RepeatFactorSampler(one_rare_image(), num_samples=length)
    epochs = [Counter(sampler) for _ in range(5)]
    assert epochs[0][0] == pytest.approx(rare, abs=1)
    assert len(sum(epochs, Counter())) == 100
    assert ("raise it to 106" in caplog.text) == (length < 106)


def test_joined_and_cut_datasets_are_sampled_as_one(tmp_path):
    data = CheckedYoloDataset.from_data_yaml(sample_data.shapes(tmp_path) / "data.yaml", "train")
    table, chosen = data.get_dataset_classes_information(), [7, 0, 1, 2, 33, 40]
    other = Counts([[0, 0, 0], [0, 2, 1]])
    nested = Subset(ConcatDataset([data, other, Subset(data, range(8, 20))]), chosen)
    same = Counts(np.vstack([table, other.table, table[8:20]])[chosen])
    assert list(RepeatFactorSampler(nested, None, 0.9)) == list(
        RepeatFactorSampler(same, None, 0.9)
    )
    renamed = CheckedYoloDataset(tmp_path, "train/images", "train/labels", 3)
    with refused("bad-option", "joins different classes"):
        RepeatFactorSampler(ConcatDataset([data, renamed]))


@given(st.integers(1, 7), st.integers(0, 5), st.none() | st.integers(106, 300))
def test_ranks_take_equal_shares_of_one_order(replicas, epoch, num_samples):
    def order(**options):
        sampler = RepeatFactorSampler(one_rare_image(), seed=3, **options)
        sampler.set_epoch(epoch)
        return list(sampler)

    shares = [
        order(num_samples=num_samples, num_replicas=replicas, rank=r) for r in range(replicas)
    ]
    merged = [index for group in zip(*shares, strict=True) for index in group]
    assert merged == order(num_samples=len(merged))
    assert set(merged) == set(range(100))


def test_epochs_advance_by_themselves_and_can_be_set():
    sampler = RepeatFactorSampler(one_rare_image())
    iter(sampler)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert first != second
    assert list(pickle.loads(pickle.dumps(sampler))) == first


def test_more_than_2_to_the_24_images():
    images = 2**24 + 5
    with pytest.raises(RuntimeError, match=r"2\^24"):
        torch.multinomial(torch.ones(images), 1, True)
    factors = np.ones(images)
    factors[-1] = 3
    draws = draw(expected_draws(factors, images + 2), images + 2, np.random.default_rng(0))
    assert (draws.sum(), draws.min(), draws[-1]) == (images + 2, 1, 3)


def test_a_stock_factors_file_and_a_short_epoch(caplog):
    ClassBalancer.precompute_sample_repeat_factors("f.json", one_rare_image(boxes=1), 0.09)
    assert Counter(RepeatFactorSampler(precomputed_factors_file="f.json"))[0] == 3
    assert len(list(RepeatFactorSampler(one_rare_image(), num_samples=10))) == 10
    assert "short-epoch" in caplog.text
    with refused("bad-option", "100 factors"):
        RepeatFactorSampler(Counts([[1]]), "f.json")


def test_bad_options_come_together():
    with refused("bad-option", "mode", "rank", "HasClassesInformation") as caught:
        RepeatFactorSampler([1], mode="lvis", oversample_threshold=-1, num_replicas=2, rank=2)
    assert len(caught.value.findings) == 4


def test_it_is_named_on_the_stock_yolo_loader_and_logs_the_balance(tmp_path, caplog):
    def loader(sampler):
        folders = {
            "data_dir": str(tmp_path),
            "images_dir": "train/images",
            "labels_dir": "train/labels",
        }
        parameters = {**folders, "classes": list(sample_data.COLOURS), "transforms": []}
        return dataloaders.dataloaders.coco_detection_yolo_format_train(
            parameters, {"sampler": sampler}
        )

    sample_data.shapes(tmp_path)
    with pytest.raises(TypeError, match="shuffle"):
        loader("ClassBalancedSampler")
    caplog.set_level("INFO")
    assert len(loader({"RepeatFactorSampler": {"oversample_threshold": 0.5}}).sampler) == 36
    assert ["blue", "4", "4", "6.25%", "11.11%"] in [
        line.split() for line in caplog.text.splitlines()
    ]


def test_the_logged_table_keeps_names_as_typed_and_leaves_out_the_middle(caplog):
    caplog.set_level("INFO")
    data = Counts(np.diag(np.arange(40, 0, -1)))
    data.classes = [f"{number:03}" for number in range(40)]
    RepeatFactorSampler(data)
    rows = [line.split() for line in caplog.text.strip().splitlines()[-31:]]
    assert (rows[0][:3], rows[-1][:3]) == (["000", "1", "40"], ["039", "1", "1"])
    assert rows[15] == ["...", "10", "more", "classes"]


def test_the_fast_path_agrees_with_the_public_interface(tmp_path):
    data = sample_data.shapes(tmp_path)
    (data / "train/labels/001.txt").write_text("")
    options = {"class_inclusion_list": ["2", "1"], "ignore_empty_annotations": True}
    dataset = CheckedYoloDataset(data, "train/images", "train/labels", 3, **options)
    slow = RepeatFactorSampler(Counts(dataset.get_dataset_classes_information()))
    assert list(RepeatFactorSampler(dataset)) == list(slow)


@pytest.mark.slow
def test_two_real_ranks_share_an_epoch_unwrapped(tmp_path):
    sample_data.shapes(tmp_path)
    ranks("""
        import json
        from super_gradients.training import dataloaders
        from checkrail.super_gradients import CheckedYoloDataset, RepeatFactorSampler

        dataset = CheckedYoloDataset(".", "train/images", "train/labels", 3)
        named = {"RepeatFactorSampler": {"oversample_threshold": 0.5}}
        sampler = dataloaders.get(dataset=dataset, dataloader_params={"sampler": named}).sampler
        assert type(sampler) is RepeatFactorSampler
        json.dump(list(sampler), open(f"order{rank}", "w"))
    """)
    first, second = (json.loads(Path(f"order{rank}").read_text()) for rank in range(2))
    assert len(first) == len(second) == 18
    assert Counter(first + second) == {index: 2 if index % 8 == 7 else 1 for index in range(32)}
