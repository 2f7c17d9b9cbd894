import pickle
import tracemalloc

import lightgbm as lgb
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkrail.lightgbm import ChunkedObjective, objective
from helpers import python, refused, third_party


def sample(classes, rows=50, scale=3.0, seed=0):
    rng = np.random.default_rng(seed)
    scores = np.asfortranarray(rng.normal(0, scale, (rows, classes) if classes > 2 else rows))
    return scores, rng.integers(classes, size=rows).astype(np.float32)


def focal_loss(gamma, alpha=None):
    def loss(scores, labels):
        logits = scores if scores.ndim == 2 else torch.stack([torch.zeros_like(scores), scores], 1)
        log_p = logits.log_softmax(1).gather(1, labels.long()[:, None])[:, 0]
        return (
            -(1 if alpha is None else torch.tensor(alpha)[labels.long()])
            * (-log_p.expm1()) ** gamma
            * log_p
        )

    return loss


def by_autograd(loss, scores, labels):
    def total(x):
        return loss(x, torch.tensor(labels)).sum()

    x = torch.tensor(np.ascontiguousarray(scores))
    hessian = torch.autograd.functional.hessian(total, x, vectorize=True).reshape(x.numel(), -1)
    return torch.func.grad(total)(x).numpy(), hessian.diag().reshape(x.shape).numpy()


@given(
    st.sampled_from([2, 3, 9]), st.floats(0, 6), st.integers(0, 999), st.sampled_from([None, "cpu"])
)
def test_derivatives_equal_autograds(classes, gamma, seed, device):
    scores, labels = sample(classes, 12, seed=seed)
    alpha = np.linspace(0.5, 2, classes).tolist()
    ours = objective("focal", gamma=gamma, alpha=alpha, hessian="exact", device=device).derivatives(
        scores, labels
    )
    np.testing.assert_allclose(
        ours, by_autograd(focal_loss(gamma, alpha), scores, labels), rtol=2e-4, atol=2e-6
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_the_safe_hessian_is_positive_where_the_exact_one_is_not(classes):
    exact = objective("focal", hessian="exact").derivatives(*sample(classes, 2000))[1]
    safe = objective("focal").derivatives(*sample(classes, 2000))[1]
    assert exact.min() < 0 < safe.min()
    assert (safe >= exact).all()


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("gamma", [0, 0.01, 0.5, 1, 2, 20])
@pytest.mark.parametrize("scale", [30, 1e4, 1e30])
def test_finite_at_any_margin(classes, gamma, scale):
    gradient, hessian = objective("focal", gamma=gamma).derivatives(*sample(classes, 500, scale))
    assert 0.99 < np.abs(gradient).max() < 3
    assert 0 < hessian.min() <= hessian.max() < 3


def test_focal_at_gamma_0_is_cross_entropy():
    np.testing.assert_array_equal(
        objective("focal", gamma=0, alpha="balanced").derivatives(*sample(3)),
        objective("cross_entropy", alpha="balanced").derivatives(*sample(3)),
    )


@given(st.sampled_from([2, 4, 12]), st.integers(1, 120), st.integers(1, 3))
def test_results_do_not_depend_on_chunks_or_threads(classes, chunk_rows, threads):
    arguments = *sample(classes, 101), np.linspace(0, 2, 101)
    whole = objective("focal", gamma=1.5, alpha="balanced").derivatives(*arguments)
    parts = objective("focal", gamma=1.5, alpha="balanced", chunk_rows=chunk_rows, threads=threads)
    np.testing.assert_array_equal(parts.derivatives(*arguments), whole)


def test_weights_and_balance_follow_each_dataset_of_one_shape():
    scores, loss = np.zeros(4), objective("cross_entropy", alpha="balanced")
    for labels, weights, expected in [
        ([0, 0, 0, 1], None, [1 / 3, 1 / 3, 1 / 3, -1]),
        ([1, 0, 1, 0], [3, 1, 1, 1], [-9 / 8, 3 / 4, -3 / 8, 3 / 4]),
    ]:
        dataset = lgb.Dataset(
            np.eye(4), labels, weight=weights, params={"verbosity": -1}
        ).construct()
        np.testing.assert_allclose(loss(scores, dataset)[0], expected, rtol=1e-6)


def test_buffers_are_reused_uncopied_and_scratch_stays_small():
    scores, labels = sample(4, 2_000_000)
    loss = objective("focal", threads=4)
    first = loss.derivatives(scores, labels)[0]
    tracemalloc.start()
    second = loss.derivatives(scores, labels)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32e6
    assert second.dtype == np.float32
    assert np.shares_memory(second.ravel(order="F"), first)
    assert len(pickle.dumps(loss)) < 1000
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(loss)).derivatives(scores, labels)[0], first
    )


def test_chunks_do_not_fault_their_scratch_in_again(monkeypatch):
    # A Dask cluster leaves this in the environment of the process that started it.
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    code = """
        import resource, numpy as np
        from checkrail.lightgbm import objective
        scores, labels = np.ones((4, 4_000_000), np.float32).T, np.ones(4_000_000, np.float32)
        loss = objective("focal", threads=2)
        loss.derivatives(scores, labels)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        loss.derivatives(scores, labels)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    assert int(python(code)) < 10_000


@pytest.mark.parametrize(
    ("function", "code", "words"),
    [
        (
            lambda s, y: (s / (s != 7), s * 0 + 1),
            "objective-not-finite",
            "row 33: Its gradient",
        ),
        (lambda s, y: (s, s * 0), "hessian-zero", "rows 0 to 49"),
        (lambda s, y: (s.T, s.T), "objective-shape", "(3, 10)"),
        (lambda s, y: s, "objective-shape", "a gradient and a Hessian"),
    ],
)
@pytest.mark.parametrize("device", [None, "cpu"])
def test_useless_results_are_refused(function, code, words, device):
    scores, labels = sample(3)
    scores[33, 1] = 7
    with refused(code, words):
        ChunkedObjective(function, chunk_rows=10, device=device).derivatives(scores, labels)


def test_bad_inputs_and_options():
    scores, labels = sample(3)
    with refused("objective-shape", "transpose"):
        objective("focal").derivatives(scores.T, labels)
    with refused("bad-option", "does not fit 3 classes"):
        objective("focal", alpha=0.25).derivatives(scores, labels)
    labels[41] = 3
    with refused("label-class", "row 41", "0 to 2"):
        objective("focal", chunk_rows=8).derivatives(scores, labels)
    with refused("bad-option", "Did you mean 'gamma'") as caught:
        objective("focal", gama=1, alpha="even", threads=0)
    assert len(caught.value.findings) == 3


def test_ranking_gets_whole_groups_or_a_refusal():
    def centred(scores, labels, sizes):
        means = np.add.reduceat(labels, np.cumsum(sizes) - sizes) / sizes
        return np.repeat(means, sizes) - labels, np.ones_like(scores)

    arguments = np.zeros(12), np.arange(12.0), None, [3, 7, 2]
    gradient = ChunkedObjective(centred, chunk_rows=4, by_group=True).derivatives(*arguments)[0]
    assert gradient.tolist() == [1, 0, -1, 3, 2, 1, 0, -1, -2, -3, 0.5, -0.5]
    with refused("groups", "by_group=True"):
        ChunkedObjective(centred).derivatives(*arguments)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_torch_loss_alone_is_enough(classes):
    scores, labels = sample(classes)
    exact = ChunkedObjective.from_loss(focal_loss(2), hessian="exact", chunk_rows=16).derivatives(
        scores, labels
    )
    np.testing.assert_allclose(exact, by_autograd(focal_loss(2), scores, labels), atol=1e-5)
    np.testing.assert_allclose(
        ChunkedObjective.from_loss(focal_loss(2)).derivatives(scores, labels)[1],
        abs(exact[1]),
        atol=1e-6,
    )
    with refused("objective-shape", "reduction='none'"):
        ChunkedObjective.from_loss(lambda s, y: s.sum()).derivatives(scores, labels)


@pytest.mark.parametrize("room", [20, 0])
def test_the_chunk_shrinks_until_it_fits(room):
    focal = objective("focal")

    def cramped(scores, labels):
        if len(scores) > room:
            raise torch.cuda.OutOfMemoryError("out of memory")
        return focal.function(scores, labels)

    loss = ChunkedObjective(cramped, device="cpu")
    if room:
        np.testing.assert_allclose(
            loss.derivatives(*sample(4)), focal.derivatives(*sample(4)), atol=1e-6
        )
        assert 10 < loss.chunk_rows <= room
    else:
        with refused("device-memory"):
            loss.derivatives(*sample(4))


def test_asking_for_a_gpu_that_is_not_there():
    with refused("bad-option", "CUDA devices", "leave out device"):
        objective("focal", device=f"cuda:{torch.cuda.device_count()}")


@pytest.mark.parametrize("device", ["meta", "xla", "hpu", "vulkan", "ipu", "xpu:9"])
def test_any_other_device_that_cannot_compute(device):
    with refused("bad-option", device, "leave out device"):
        objective("focal", device=device)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [2, 4])
def test_both_sets_of_device_buffers_and_the_hosts_threads(classes):
    scores, labels = sample(classes, 700_001)
    arguments = scores, labels, np.linspace(0, 2, len(labels))
    loss = objective("focal", alpha="balanced", device="cpu", chunk_rows=150_000, threads=2)
    expected = objective("focal", alpha="balanced").derivatives(*arguments)
    np.testing.assert_allclose(loss.derivatives(*arguments), expected, atol=1e-5)
    labels[400_000] = 9
    with refused("label-class", "row 400000"):
        objective("focal", device="cpu", chunk_rows=150_000).derivatives(*arguments)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("classes", [2, 4])
def test_on_a_gpu(classes):
    arguments = sample(classes, 3_000_000)
    torch.cuda.reset_peak_memory_stats()
    ours = objective("focal", device="cuda").derivatives(*arguments)
    np.testing.assert_allclose(ours, objective("focal").derivatives(*arguments), atol=1e-5)
    assert torch.cuda.max_memory_allocated() < 400e6


def test_a_third_partys_objective_trains_by_name_and_numpy_needs_no_torch(tmp_path):
    variables = third_party(
        tmp_path,
        "[checkrail.lightgbm.objectives]\nshifted = theirs:shifted",
        theirs="def shifted(by):\n    return lambda x, labels: (x - labels - by, x * 0 + 1)",
    )
    code = """
        import sys, lightgbm, numpy
        from checkrail.lightgbm import objective, train
        X = numpy.arange(100.0)[:, None]
        params = {"objective": "shifted", "objective_params": {"by": 5}, "verbosity": -1}
        print(train(params, lightgbm.Dataset(X, X[:, 0] > 49)).predict(X[[0, 99]]).round(2))
        params = {"objective": objective("focal"), "verbosity": -1}
        lightgbm.train(params, lightgbm.Dataset(X, X[:, 0] > 49))
        print("torch" in sys.modules)
    """
    printed = python(code, variables=variables).splitlines()
    # LightGBM 4.3 forgets its verbosity under any custom objective.
    if lgb.__version__.startswith("4.3."):
        printed = [line for line in printed if "[LightGBM]" not in line]
    assert printed == ["[5. 6.]", "False"]
