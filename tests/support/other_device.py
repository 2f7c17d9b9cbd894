"""A second device without a card: tensors that say `meta`, hold real values, and do not mix."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("meta")
_COPIES = (torch.ops.aten.copy_, torch.ops.aten._to_copy)
# A GPU takes indices from the host too.
_INDEXING = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        away = torch.Tensor._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), dtype=real.dtype, device=DEVICE
        )
        away.real_values = real
        return away

    def __repr__(self):
        return f"Away({self.real_values})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _call(function, args, dict(kwargs or {}))


def _call(function, args, kwargs):
    tensors = [value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)]
    is_away = any(isinstance(tensor, Away) for tensor in tensors)
    # As on a GPU, a single number on the host goes with anything.
    at_home = [tensor for tensor in tensors if not isinstance(tensor, Away) and tensor.ndim]
    kind = function.overloadpacket
    may_mix = kind in _COPIES or (kind in _INDEXING and isinstance(args[0], Away))
    if is_away and at_home and not may_mix:
        raise RuntimeError(f"{function} has tensors on two devices")
    if kwargs.get("device") is not None:
        is_away, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
    real_args, real_kwargs = tree_map(lambda v: getattr(v, "real_values", v), (args, kwargs))
    result = function(*real_args, **real_kwargs)
    given = {id(getattr(tensor, "real_values", tensor)): tensor for tensor in tensors}

    def wrapped(value):
        if function._schema.is_mutable and id(value) in given:
            return given[id(value)]
        return Away(value) if is_away and torch.is_tensor(value) else value

    return tree_map(wrapped, result)


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _call(function, args, dict(kwargs or {}))


@contextmanager
def other_device():
    with _Mode():
        yield DEVICE
