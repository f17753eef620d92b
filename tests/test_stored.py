"""Never regenerate a fixture: each stands for what users have stored."""

import dataclasses
import shutil

import numpy as np
import pytest
from helpers import ROOT

from lapid_jax import run_folder, schema
from lapid_jax.config import flatten
from lapid_jax.errors import UserError
from lapid_jax.report import report, rows
from lapid_jax.training import evaluate, load_trained, train

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format_*"))
FIRST = run_folder.read_json(FIXTURES[0] / "run/config.json")


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def fixture(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "fixture"))
    shutil.copy(FIXTURES[0] / "images.zip", ".")
    return tmp_path / "fixture"


def test_every_format_has_a_fixture():
    versions = [run_folder.read_json(path / "run/config.json")["format_version"] for path in FIXTURES]
    assert versions == list(range(1, run_folder.FORMAT_VERSION + 1))


def test_a_stored_run_opens_whole(fixture):
    stored = run_folder.read_json(fixture / "run/results.json")
    for model in ("run", "model.safetensors"):
        scored = evaluate(model, {"data.path": "images.zip"})
        np.testing.assert_allclose(scored["per_step"], stored["per_step"], atol=0.02)
    assert run_folder.read_json(fixture / "run/results.json") == stored
    (row,) = rows.collect([fixture / "run"])
    assert row.method == "LA-PID" and len(row.first["episode_scores"]) == 51
    assert "conv4 (filters=4)" in report(["run"]) and load_trained("run").record["skipped_steps"] == 0
    config = run_folder.read_config(fixture / "run")
    config.data.path = "images.zip"
    assert train(config, "run")["accuracy"] == stored["accuracy"]
    config.train.steps += 1
    assert train(config, "run")["trained_steps"] == stored["trained_steps"] + 1
    assert run_folder.read_json(fixture / "run/config.json")["format_version"] == run_folder.FORMAT_VERSION


def test_an_edit_to_a_stored_config_is_refused(fixture):
    path = fixture / "run/config.json"
    stored = run_folder.read_json(path)
    stored["model"]["activation"] = "gelu"
    run_folder.write_json(path, stored)
    with pytest.raises(UserError, match="has been edited"):
        load_trained("run")


def first_format(changes):
    stored = flatten(FIRST) | changes
    return flatten(run_folder.from_stored_form(stored, ROOT))


@pytest.mark.parametrize("rule", ["lapid", "alfa", "modgrad"])
def test_defaults_are_free_to_change(rule, monkeypatch):
    changes = {"rule.name": rule, "model.filters": 0}
    before, real = first_format(changes), schema.schema

    def with_other_defaults(given, extra):
        def other(entry):
            if type(entry.default) is str:
                return entry._replace(default=next(reversed(list(entry.setting.choices)), "other"))
            numbers = type(entry.default) in (int, float)
            setting = dataclasses.replace(entry.setting, high=np.inf)
            return entry._replace(default=entry.default + 1, setting=setting) if numbers else entry

        return {key: other(entry) if key in before else entry for key, entry in real(given, extra).items()}

    monkeypatch.setattr(schema, "schema", with_other_defaults)
    after = first_format(changes)
    then = [
        "model.filters",
        "model.activation",
        "data.warp",
        "train.muon",
        "train.ways",
        "eval.views",
        "eval.models",
    ]
    then += {
        "alfa": ["rule.weight_decay"],
        "modgrad": ["rule.context", "rule.hidden", "rule.context_limit"],
    }.get(rule, [])
    assert [after[key] for key in then] == [before[key] for key in then] and after["model.filters"] == 48


def test_a_perceptron_that_was_stored_under_another_name_gets_its_own():
    values = first_format({"problem": "regression", "data.name": "sinusoid", "model.name": "resnet50"})
    assert values["model.name"] == "perceptron" and "model.head" not in values


def test_a_later_format_is_refused():
    with pytest.raises(UserError, match="format version 99"):
        first_format({"format_version": 99})
