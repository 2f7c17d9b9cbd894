"""Features in any form that is held in memory, as the numbers that LightGBM would see."""

from __future__ import annotations

from dataclasses import dataclass

import narwhals.stable.v1 as narwhals
import numpy as np

from checkrail.lightgbm.inputs import private
from checkrail.lightgbm.inputs.frames import CategoryLists, Features


@dataclass(frozen=True)
class Matrix:
    blocks: list[np.ndarray]
    pandas_categorical: CategoryLists | None = None

    @classmethod
    def of(cls, data: Features, pandas_categorical: CategoryLists | None) -> Matrix | None:
        """None for a file, a sparse matrix or a Sequence."""
        if narwhals.dependencies.is_pandas_dataframe(data):
            values, pandas_categorical = private.frame_values(data, pandas_categorical)
            return cls([values], pandas_categorical)
        if narwhals.dependencies.is_into_dataframe(data):
            frame = narwhals.from_native(data, eager_only=True)
            kinds = set(frame.schema.dtypes())
            if not all(kind.is_numeric() or kind == narwhals.Boolean for kind in kinds):
                return None
            kind = narwhals.Float32 if kinds == {narwhals.Float32()} else narwhals.Float64
            data = frame.select(narwhals.all().cast(kind)).to_numpy()
        blocks = data if isinstance(data, list) else [data]
        if blocks and all(isinstance(block, np.ndarray) and block.ndim == 2 for block in blocks):
            return cls([_as_floats(block) for block in blocks], pandas_categorical)
        return None

    @property
    def rows(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def width(self) -> int:
        return self.blocks[0].shape[1]

    def column(self, number: int) -> np.ndarray:
        return np.concatenate([block[:, number] for block in self.blocks])


def _as_floats(block: np.ndarray) -> np.ndarray:
    """As in LightGBM, any type but float64 becomes float32."""
    if block.dtype == np.float64:
        return block
    return np.asarray(block, np.float32)
