"""What is declared is what can be set, and what is set is what runs."""

import copy
import inspect
from typing import Annotated

import pytest

from lapid_jax import cli, rules
from lapid_jax.config import NAMED, flatten, load_config, override
from lapid_jax.config_file import run_config_file
from lapid_jax.errors import UserError
from lapid_jax.extend import BACKBONES, RULES, Backbone, Setting
from lapid_jax.learners.classifier import Classifier
from lapid_jax.presets import METHODS, method_name


def loaded(folder, settings, *more):
    (folder / "mine.py").write_text(f"def get_config():\n    return {settings!r}\n")
    return load_config(str(folder / "mine.py"), *more)


def test_the_order_is_preset_own_keys_named_presets_flags(tmp_path):
    own = {"preset": "recipe", "model.filters": 32, "model.norm": "frozen"}
    config = loaded(tmp_path, own)
    assert (config.model.filters, config.model.activation, config.model.norm) == (32, "gelu", "frozen")
    assert loaded(tmp_path, own, {}, ["released"]).model.norm == "batch"
    assert loaded(tmp_path, own, {}, ["modgrad"]).model.filters == 64
    assert loaded(tmp_path, own, {"model.filters": 5}, ["modgrad"]).model.filters == 5


@pytest.mark.parametrize("name", NAMED)
def test_what_a_shipped_file_says_is_what_runs(name):
    said = flatten(
        {key: x for key, x in run_config_file(NAMED[name]).items() if key not in ("preset", "fallback")}
    )
    assert said.items() <= flatten(load_config(name)).items()


def test_a_fallback_applies_where_nothing_else_does():
    assert [load_config("fc100", presets=presets).train.steps for presets in ([], ["maml"])] == [3000, 15000]
    assert load_config("sinusoid", {"rule.name": "modgrad"}).rule.context_limit == 1


def test_a_protocol_changes_the_protocol_alone():
    plain, released = (flatten(load_config("cifar_fs", presets=presets)) for presets in ([], ["released"]))
    assert released == plain | {"protocol": "released", "model.norm": "batch"}


def test_a_backbone_has_its_own_width_unless_it_is_given_another():
    wrn = {"model.name": "wrn28_10"}
    assigned = copy.deepcopy(load_config())
    assigned.model.name = "wrn28_10"
    for config in (load_config("cifar_fs", wrn), override(load_config(), wrn), override(assigned)):
        assert config.model.filters == 160 and BACKBONES.title(config) == "wrn28_10"
    assigned.model.filters, assigned.rule.name = 48, "sgd"
    assert (
        BACKBONES.title(override(assigned)) == "wrn28_10 (filters=48)"
        and "decay" not in override(assigned).rule
    )
    assert load_config("cifar_fs", {"model.filters": "0"}).model.filters == 48
    assert BACKBONES.title(load_config("cifar_fs", wrn | {"model.filters": 64})) == "wrn28_10 (filters=64)"


@pytest.mark.parametrize(
    ("name", "others", "key", "value"),
    [
        ("navigation", {}, "train.learning_rate", 0.003),
        ("navigation", {}, "train.multi_step_loss", 0.5),
        ("sinusoid", {}, "train.max_kl", 0.1),
        ("sinusoid", {}, "train.muon", 1),
        ("sinusoid", {}, "model.head", "zero"),
        ("sinusoid", {}, "episode.ways", 3),
        ("sinusoid", {}, "eval.views", 2),
        ("glyphs", {}, "data.path", "photos"),
        ("glyphs", {}, "model.hidden", "3,3"),
        ("glyphs", {}, "train.batch_size", 8),
        ("glyphs", {}, "eval.extra_steps", 1),
        ("glyphs", {"rule.name": "sgd"}, "rule.inputs", "loss"),
        ("glyphs", {"model.name": "resnet12"}, "model.activation", "gelu"),
        ("glyphs", {"problem": "supervised"}, "train.ways", 7),
        ("cifar_fs", {}, "data.split_seed", 1),
    ],
)
def test_a_key_that_nothing_uses_is_refused(name, others, key, value, tmp_path):
    changes = others | {key: value}
    for attempt in (lambda: load_config(name, changes), lambda: loaded(tmp_path, {"base": name} | changes)):
        with pytest.raises(UserError, match=f"nothing in this run uses {key}"):
            attempt()


def test_a_network_or_a_preset_that_cannot_be_used_is_refused():
    with pytest.raises(UserError, match=r"unknown model.name 'resnet50'"):
        load_config("sinusoid", {"model.name": "resnet50"})
    with pytest.raises(UserError, match="the preset released"):
        load_config("sinusoid", presets=["released"])


def test_a_files_keys_give_way_with_the_rule_that_they_were_for(tmp_path):
    config = loaded(tmp_path, {"rule.name": "pid", "rule.kp": 2, "rule.decay": 0.5}, {"rule.name": "lapid"})
    assert "kp" not in config.rule and config.rule.decay == 0.5


@pytest.mark.parametrize("name", RULES)
def test_every_argument_of_a_rule_is_a_key(name):
    assert set(inspect.signature(RULES[name]).parameters) <= set(
        load_config(changes={"rule.name": name}).rule
    )


@pytest.mark.parametrize("name", METHODS)
def test_a_preset_gives_the_method_of_its_name(name):
    values = flatten(load_config("cifar_fs", presets=[name]))
    assert method_name(values, values) == METHODS[name].title


def test_a_new_backbone_brings_its_own_settings(capsys):
    class Stack(Backbone):
        depth: Annotated[int, Setting("Layers in the stack", low=1, high=9)] = 2
        norm: str = "its own"

    BACKBONES["stack"] = Stack
    backbone = Classifier.from_config(
        load_config(changes={"model.name": "stack", "model.depth": "3"})
    ).backbone
    assert (backbone.depth, backbone.norm) == (3, "its own")
    with pytest.raises(UserError, match=r"model.depth must be at most 9"):
        load_config(changes={"model.name": "stack", "model.depth": 10})
    with pytest.raises(UserError, match=r"uses model.depth; it is for stack"):
        load_config(changes={"model.depth": 3})
    assert cli.main(["config", "--config.model.name=stack"]) == 0
    assert ["model.depth=2", "#", "Layers"] in [
        line.split()[:3] for line in capsys.readouterr().out.splitlines()
    ]


def test_a_rule_without_annotations_gets_the_keys_that_it_names(tmp_path):
    got = []
    RULES["bare"] = lambda learning_rate, steps, decay, weight_decay=0.2, hidden=(3,): got.append(
        (learning_rate, steps, decay, weight_decay, hidden)
    )
    RULES.build(loaded(tmp_path, {"rule.name": "bare", "rule.decay": 0.5, "extra.hidden": (7, 8)}))
    assert got == [(0.01, 5, 0.5, 0.2, (7, 8))]
    RULES["no_rate"] = lambda: rules.sgd()
    with pytest.raises(UserError, match=r"uses rule.learning_rate"):
        load_config(changes={"rule.name": "no_rate", "rule.learning_rate": 1})
    with pytest.raises(UserError, match=r"argument for extra.hidden"):
        loaded(tmp_path, {"rule.name": "bare", "extra.hidden": 1}, {"rule.name": "sgd", "extra.hidden": 2})


def test_the_printed_config_gives_the_same_config_as_flags(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["config", "--config=cifar_fs", "--config.episode.shots=1"]) == 0
    printed = dict(
        line.partition("  #")[0].strip().split("=") for line in capsys.readouterr().out.splitlines()
    )
    assert override({}, printed) == load_config("cifar_fs", {"episode.shots": 1}) and not list(
        tmp_path.iterdir()
    )
