"""Learned rules as files, which hold arrays and settings and no code."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import optax
import safetensors.numpy

from lapid_jax.errors import UserError, choose
from lapid_jax.files import header_of, write_whole
from lapid_jax.rules import BUILT_IN, Rule
from lapid_jax.weights import Arrays, PyTree, filled, named_arrays

RULE_FORMAT = 1
_METADATA_KEY = "lapid_jax_rule"


def _outline(tree: PyTree, arrays: Arrays) -> PyTree:
    """The tree as JSON, with the key in `arrays` in place of each array."""
    if isinstance(tree, list | tuple):
        return [_outline(item, arrays) for item in tree]
    if isinstance(tree, dict):
        return {key: _outline(item, arrays) for key, item in tree.items()}
    if tree is None:
        return None
    if not jax.tree_util.all_leaves(
        [tree]
    ):  # A model's own class, as in Meta-SGD's rates. Only its names matter.
        return _outline(named_arrays(tree), arrays)
    arrays[key := str(len(arrays))] = np.array(tree, order="C")
    return key


def save_rule(path: str | os.PathLike[str], rule: Rule, learned: PyTree) -> None:
    """Writes a built-in rule, with its settings and what it has learned, as one safetensors file.

    Args:
        path: The file. It replaces only another saved rule.
        rule: As a function of `lapid_jax.rules` returned it.
        learned: From `rule.init`, after any training.
    """
    if not (made_by := getattr(rule.optimizer, "made_by", None)):
        raise UserError(
            "only a built-in rule can be saved, since a file holds no code; save the arrays of yours"
        )
    if Path(path).exists() and not header_of(Path(path), _METADATA_KEY):
        raise UserError(f"{path} exists, and is not a saved rule")
    name, arguments = made_by
    for argument, value in arguments.items():
        if any(callable(leaf) or np.ndim(leaf) for leaf in jax.tree.leaves(value)):
            raise UserError(
                f"{argument} holds a schedule or an array, and a saved rule's arguments are plain numbers"
            )
    keys = sorted(learned) if isinstance(learned, dict) else None
    # ModGrad's keys are its layers' names, and the other rules' do not depend on the model.
    model = dict.fromkeys(keys or ["layer"], np.ones((2, 2), np.float32))
    if keys != (parts := sorted(jax.eval_shape(rule.init, jax.random.key(0), model))):
        raise UserError(f"learned must come from this rule's init, which gives a dict with the keys {parts}")
    arrays: Arrays = {}
    header = {"format_version": RULE_FORMAT, "rule": name, "arguments": arguments}
    header["learned"] = _outline(learned, arrays)
    text = json.dumps(header, default=lambda value: np.asarray(value).tolist())
    write_whole(Path(path), safetensors.numpy.save(arrays, {_METADATA_KEY: text}))


def _of_run(path: Path) -> optax.GradientTransformation:
    # The trainer is slow to import, and a saved rule does not need it.
    from lapid_jax.config import override
    from lapid_jax.learners.adaptation import Adaptation
    from lapid_jax.learners.classifier import Classifier
    from lapid_jax.training import load_trained

    trained = load_trained(path)
    config = override(trained.config)
    if config.problem == "features":
        raise UserError(f"the rule of {path} reads cues that only `predict` measures; give it to that")
    adaptation = Adaptation.from_config(config)
    params: dict[str, PyTree] = {
        name.removeprefix("best/0/"): x
        for name, x in trained.arrays.items()
        if name.startswith("best/0/backbone/")
    }
    if trained.record["seen"]["train"]:  # A classifier, whose head is made for each task.
        params |= {f"head/{name}": x for name, x in Classifier.from_config(config).blank_head(1).items()}
    else:
        params = {name.removeprefix("backbone/"): x for name, x in params.items()}
    like = jax.eval_shape(lambda: adaptation.rule.init(jax.random.key(0), adaptation.adapted_part(params)))
    return adaptation.rule.optimizer(
        jax.device_put(filled(like, trained.arrays, "best/0/rule/", any_shape=True))
    )


def load_rule(path_or_run: str | os.PathLike[str]) -> optax.GradientTransformation:
    """A learned rule as an optax transformation, from `save_rule`, a run folder or an exported run. It runs no code.

    Unless it is `lapid(shared=True)`, or learns nothing, it takes only the layers that it was learned for.
    """
    path = Path(path_or_run)
    if not (header := header_of(path, _METADATA_KEY)):
        return _of_run(path)
    if header["format_version"] != RULE_FORMAT:
        raise UserError(
            f"{path} has rule format {header['format_version']}, and this release reads {RULE_FORMAT}"
        )
    arrays = safetensors.numpy.load_file(path)
    learned = jax.tree.map(lambda key: jax.numpy.asarray(arrays[key]), header["learned"])
    return choose("rule", header["rule"], BUILT_IN)(**header["arguments"]).optimizer(learned)
