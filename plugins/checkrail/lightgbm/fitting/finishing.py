"""Make a model that was trained with a custom objective predict probabilities by itself."""

from __future__ import annotations

import re

import lightgbm

from checkrail.lightgbm.fitting.initial_score import Doubles


def finish_model(
    booster: lightgbm.Booster, initial: Doubles | None, *, in_place: bool = False
) -> None:
    """Fold the `initial` score into the first trees, and set the link function.

    The link is set by naming the built-in objective that has the same one. `in_place` keeps
    the booster's datasets.
    """
    outputs = booster.num_model_per_iteration()
    if initial is not None:
        first_trees = booster.model_to_string(num_iteration=1)
        leaves = re.findall(r"^num_leaves=(\d+)$", first_trees, re.MULTILINE)
        for tree, count in enumerate(leaves):
            for leaf in range(int(count)):
                booster.set_leaf_output(
                    tree, leaf, booster.get_leaf_output(tree, leaf) + initial[tree]
                )
    name = "multiclass" if outputs > 1 else "binary"
    if in_place:
        booster.reset_parameter({"objective": name, "num_class": outputs, "sigmoid": 1})
        return
    line = f"objective={name} " + (f"num_class:{outputs}" if outputs > 1 else "sigmoid:1")
    text = re.sub(r"(?m)^objective=.*\n", "", booster.model_to_string(num_iteration=-1), count=1)
    text = text.replace("\nfeature_names=", f"\n{line}\nfeature_names=", 1)
    booster.model_from_string(text.replace("[objective: custom]", f"[objective: {name}]", 1))
    booster.params["objective"] = name
