"""The booster as a callback gets it: still in training, but predicting as the finished one will."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from lightgbm import Booster, Dataset

from checkrail.core.codes import BAD_CALL
from checkrail.lightgbm import codes
from checkrail.lightgbm.models.fold_back import FoldBack


class UnfinishedBooster(Booster):
    """LightGBM takes custom gradients only while a booster has no objective, and so no link.

    This shares all of that booster's state, and adds the link to whatever leaves it.
    """

    __slots__ = ("_booster", "_drops_trees", "_finished")

    def __init__(self, booster: Booster, finished: Callable[..., str], drops_trees: bool) -> None:
        self.__dict__ = booster.__dict__  # type: ignore[misc]
        self._booster, self._finished, self._drops_trees = booster, finished, drops_trees

    def __del__(self) -> None:
        """The handle is the other booster's to free."""

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return Booster, (None, None, None, self.model_to_string(-1))

    def model_to_string(
        self,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str = "split",
    ) -> str:
        text = self._booster.model_to_string(num_iteration, start_iteration, importance_type)
        return self._finished(text, has_first_trees=start_iteration <= 0)

    def save_model(self, filename: str | Path, *arguments: Any, **options: Any) -> Booster:
        self._whole().save_model(filename, *arguments, **options)
        return self

    def dump_model(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return self._whole().dump_model(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        return self._whole().predict(*arguments, **options)

    def eval_train(self, feval: object = None) -> list[object]:
        if feval is not None and self._drops_trees:
            raise codes.DART_KEPT_BOOSTER.refusal(
                place="eval_train",
                problem="Under dart, a custom metric there would change the trees.",
                remedy="Put the training set in valid_sets.",
            )
        return self._booster.eval_train(feval)

    def _whole(self) -> Booster:
        whole = Booster(model_str=self._finished(self._booster.model_to_string(-1)))
        whole.best_iteration = self.best_iteration
        return whole


class RecodedBooster(UnfinishedBooster):
    """The booster of a run on recoded columns, which speaks of the user's own columns.

    Only the folded-back text has those features, and the trees of a continued model.
    """

    __slots__ = ("_fold_back",)

    def __init__(
        self, booster: Booster, finished: Callable[..., str], drops_trees: bool, fold_back: FoldBack
    ) -> None:
        super().__init__(booster, finished, drops_trees)
        self._fold_back = fold_back

    def reset_parameter(self, params: Mapping[str, Any]) -> Booster:
        """An option with a value for each feature, such as `feature_contri`, is recoded too."""
        self._booster.reset_parameter(self._fold_back.reset(params))
        return self

    def model_to_string(
        self,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str = "split",
    ) -> str:
        return self._whole().model_to_string(num_iteration, start_iteration, importance_type)

    def feature_importance(self, *arguments: Any, **options: Any) -> Any:
        return self._whole().feature_importance(*arguments, **options)

    def feature_name(self) -> list[str]:
        return self._whole().feature_name()

    def num_feature(self) -> int:
        return self._whole().num_feature()

    def num_trees(self) -> int:
        return self._whole().num_trees()

    def current_iteration(self) -> int:
        return self._whole().current_iteration()

    def add_valid(self, data: Dataset, name: str) -> NoReturn:
        """`eval` comes here with a Dataset that is new to the run."""
        raise BAD_CALL.refusal(
            place=f"the Dataset {name}",
            problem="This run trains on recoded columns, and that Dataset is not recoded.",
            remedy="Put it in valid_sets, or score the model's predictions.",
        )
