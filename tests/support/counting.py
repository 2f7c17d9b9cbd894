"""Count, on a CPU, what would be kernel launches and waits for the host on a GPU."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "scalar_tensor"}
_FREE |= {"_record_function_enter_new", "_record_function_exit", "promote_types"}
# The host has to know their results, or the sizes of them.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "unique_consecutive"}
_WAITING |= {"_unique2", "repeat_interleave"}


class Counts:
    def __init__(self):
        self.kernels, self.waits = Counter(), Counter()


class _Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        # A tensor made from host data would be copied to the device.
        if name == "lift_fresh" or not (function.is_view or name in _FREE):
            self.counts.kernels[name] += 1
        by_mask = name in ("index", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if name in _WAITING or by_mask:
            self.counts.waits[name] += 1
        return function(*args, **(kwargs or {}))


class _Transfers(TorchFunctionMode):
    """On a CPU these reach no operator."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := function.__name__) in ("cpu", "tolist"):
            self.counts.kernels[name] += 1
            self.counts.waits[name] += 1
        return function(*args, **(kwargs or {}))


@contextmanager
def counted():
    counts = Counts()
    with _Operators(counts), _Transfers(counts):
        yield counts
