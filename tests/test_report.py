import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import PATH, ROOT, run, tiny
from scipy import stats

from lapid_jax import cli, run_folder, text
from lapid_jax.config import flatten, load_config, override
from lapid_jax.errors import UserError
from lapid_jax.papers import QUOTED_ONLY, TABLES
from lapid_jax.presets import method_name
from lapid_jax.report import report, rows
from lapid_jax.report.paired import difference
from lapid_jax.reproduce import Options, plan


def variant(finished_run, folder, changes, accuracy, presets=(), config="glyphs", **more):
    """A copy of a run that claims other settings and another score."""
    shutil.copytree(finished_run, folder)
    claimed = tiny(changes) if config == "glyphs" else load_config(config, changes, presets)
    stored = run_folder.stored_form(claimed)
    run_folder.write_json(folder / "config.json", stored)
    results = run_folder.read_json(folder / "results.json") | {"config": stored, "accuracy": accuracy}
    results["method"] = method_name(flatten(claimed), flatten(claimed))
    run_folder.write_json(folder / "results.json", results | more)


def read_table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text().splitlines()))


def test_seeds_are_pooled_and_nothing_else_is(finished_run, tmp_path):
    cell = {"data.name": "cifar_fs", "episode.ways": 5, "rule.steps": 5}
    variant(finished_run, tmp_path / "a", cell, 0.5)
    variant(finished_run, tmp_path / "a copy", cell, 0.5)
    variant(finished_run, tmp_path / "b", cell | {"seed": 1}, 0.6)
    variant(finished_run, tmp_path / "c", cell | {"model.init_from": "=a_b|$\\x{"}, 0.7)
    markdown = report([tmp_path])
    lines = [
        (x["Method"], x["Score"], x["Seeds"], x["SD over seeds"], x["Published"])
        for x in read_table(tmp_path / "report")
    ]
    assert lines == [
        ("LA-PID", "55.00", "2", "7.07", "64.23"),
        ("LA-PID", "70.00", "1", "", "64.23"),
        ("L2TT (quoted)", "", "", "", "58.50"),
    ]
    assert "train.steps=40" in markdown and "model.filters=8" in markdown
    report([tmp_path / "a"])
    assert "Trained steps: 40." in (tmp_path / "a/report/table.tex").read_text()
    assert r"=a_b\|\$\\x{" in markdown
    assert r"=a\_b\textbar{}\$\textbackslash{}x\{" in (tmp_path / "report/table.tex").read_text()


def test_figures_show_the_runs_own_numbers(finished_run, tmp_path, drawn):
    report([finished_run], tmp_path)
    results, log = run_folder.read_json(finished_run / "results.json"), run_folder.read_metrics(finished_run)
    arrays = np.load(finished_run / "inspection.npz")
    assert drawn["accuracy"][0].patches[0].get_width() == pytest.approx(100 * results["accuracy"])
    np.testing.assert_allclose(
        drawn["inner_steps"][0].lines[0].get_ydata(), 100 * np.array(results["per_step"])
    )
    for curve, key in zip(drawn["training"][0].lines, ("accuracy", "val_accuracy"), strict=True):
        np.testing.assert_allclose(curve.get_xydata(), [(x["step"], 100 * x[key]) for x in log if key in x])
    gains = arrays["gains"].transpose(2, 3, 1, 0)
    expected = [*gains.mean(-1), *(100 * gains.std(-1) / gains.mean(-1))]
    for values, axis in zip(expected, drawn["gains-1"], strict=True):
        np.testing.assert_allclose(axis.images[0].get_array(), values, rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(drawn["tsne"][0].collections[0].get_array(), arrays["labels"])
    assert {path.stem for path in tmp_path.glob("*.png")} == set(drawn)


def test_every_difference_from_the_paper_is_listed(finished_run, tmp_path):
    unlike = {"rule.first_order": True, "rule.noise": 0.1, "data.image_size": 84, "rule.decay": 0.5}
    variant(finished_run, tmp_path / "as printed", {"seed": 3}, 0.7, ["paper"], "cifar_fs")
    variant(finished_run, tmp_path / "unlike", unlike, 0.6, ["paper"], "cifar_fs")
    as_printed, other = rows.collect([tmp_path])
    assert as_printed.published == other.published == pytest.approx(0.789) and as_printed.departures == []
    assert sorted(other.departures) == sorted(f"{key}={value}" for key, value in unlike.items())


def test_weights_under_another_rule_get_no_published_figure(finished_run, tmp_path):
    variant(finished_run, tmp_path / "run", {}, 0.7, ["paper"], "cifar_fs")
    trained = run_folder.read_config(tmp_path / "run")
    scored = override(trained, {"rule.name": "sgd"})
    results = run_folder.read_json(tmp_path / "run/results.json") | {"config": run_folder.stored_form(scored)}
    results["method"] = method_name(flatten(trained), flatten(scored))
    run_folder.write_json(tmp_path / "run/evaluations/sgd.json", results)
    found = [(row.method, bool(row.published)) for row in rows.collect([tmp_path])]
    assert found == [("LA-PID", True), ("LA-PID, scored with rule.name=sgd", False)]


def test_with_one_seed_the_paired_interval_is_students():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 1, 30))
    low, high = stats.ttest_rel(ours[0], theirs[0]).confidence_interval()
    assert difference(ours, theirs, True) == pytest.approx(((low + high) / 2, (high - low) / 2, False))


@pytest.mark.parametrize("same_seeds", [True, False])
def test_the_paired_interval_covers_the_truth_over_episodes_and_seeds(same_seeds):
    random = np.random.default_rng(0)

    def covers():
        hardness = random.normal(0, 10, 200)
        ours, theirs = (
            mean
            + hardness
            + random.normal(0, 4, 200)
            + random.normal(0, 0.5, (3, 1))
            + random.normal(0, 3, (3, 200))
            for mean in (1, 0)
        )
        mean, interval, _ = difference(ours, theirs, same_seeds)
        return abs(mean - 1) < interval

    assert 0.93 < np.mean([covers() for _ in range(1000)]) < 0.985


def test_a_report_pairs_only_rows_that_met_the_same_episodes(finished_run, tmp_path):
    scores = np.linspace(0.2, 0.8, 51)
    for name, changes, gain in [
        ("a0", {}, 0),
        ("a1", {"seed": 1}, 0.1),
        ("b0", {"rule.name": "alfa"}, 0.02),
        ("b1", {"rule.name": "alfa", "seed": 1}, 0.12),
        ("c", {"rule.name": "sgd", "eval.seed": 1}, 0),
    ]:
        variant(finished_run, tmp_path / name, changes, 0.5 + gain, episode_scores=list(scores + gain))
    protocol = run_folder.read_json(finished_run / "results.json")["protocol"]
    for rule, other in [("pid", {"vary": True}), ("meta_sgd", {"source_weights": [1, 2]})]:
        more = {"episode_scores": list(scores), "protocol": protocol | other}
        variant(finished_run, tmp_path / rule, {"rule.name": rule}, 0.5, **more)

    def paired(*options):
        assert cli.main(["report", str(tmp_path), *options]) == 0
        return {
            x["Method"]: (x["Paired difference"], x["Paired with"]) for x in read_table(tmp_path / "report")
        }

    none = ("", "")
    assert paired() == {
        "LA-PID": none,
        "ALFA": ("2.00 ± 0.00", "LA-PID (a0), over episodes and seeds"),
        "MAML": none,
        "PID, fixed gains": none,
        "Meta-SGD": none,
    }
    assert paired("--against", str(tmp_path / "b1"))["LA-PID"][0] == "−2.00 ± 0.00"


def test_a_run_tuned_on_validation_pools_with_its_other_seeds(finished_run, tmp_path):
    variant(finished_run, tmp_path / "tuned", {"eval.split": "val"}, 0.4)
    (tmp_path / "tuned" / run_folder.EVALUATIONS).mkdir()
    shutil.copy(finished_run / "results.json", tmp_path / "tuned" / run_folder.EVALUATIONS / "test.json")
    variant(finished_run, tmp_path / "again", {"seed": 1}, 0.6)
    pools = {row.results[0].settings["eval.split"]: len(row.results) for row in rows.collect([tmp_path])}
    assert pools == {"val": 1, "test": 2}


def test_report_replaces_only_its_own_files(finished_run, tmp_path):
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(UserError, match="not from `lapid report`"):
        report([finished_run], tmp_path)
    with pytest.raises(UserError, match="no finished run"):
        report([tmp_path])


def test_formulas_stay_text():
    assert [text.spreadsheet(cell) for cell in ("=1+1", " @x", "-1", "a=b")] == [
        "'=1+1",
        "' @x",
        "'-1",
        "a=b",
    ]


def settings_of(arguments):
    rest, changes = cli._split_keys(arguments)
    return changes, [item.partition("=")[2] for item in rest if item.startswith("--preset")]


@pytest.mark.parametrize("table", TABLES)
def test_each_table_plans_exactly_its_cells(table, tmp_path):
    trained, cells = {}, set()
    for job in plan(table, Options(tmp_path)):
        if job.arguments[0] == "train":
            config = trained[job.folder] = load_config(
                job.arguments[1].partition("=")[2], *settings_of(job.arguments)
            )
            if config.problem == "supervised" and table == "modgrad":
                continue
            batches = ((3, 1), (3, 5)) if table == "modgrad" else ((4, 1), (2, 5))
            assert (config.train.meta_batch, config.episode.shots) in batches
            assert (config.model.name == "wrn28_10") == (Path(config.model.init_from) in trained)
        else:
            config = override(trained[job.folder], *settings_of(job.arguments))
        scored, as_trained = flatten(config), flatten(trained[job.folder])
        result = rows.Result(
            job.folder,
            {"method": method_name(as_trained, scored), "protocol": {"split": "test"}},
            scored,
            as_trained,
        )
        cells.add(rows._cell(result))
        assert rows.Row([result], rows._cell(result), {}).departures == []
    wanted = {cell for cell in TABLES[table] if cell.method != QUOTED_ONLY}
    assert cells == wanted | {cell._replace(tested_on="") for cell in wanted}
    listed = run([ROOT / f"launch/{table}.sh", "--dry-run", f"--workdir={tmp_path}"], PATH=PATH).stdout
    assert [shlex.split(line)[1:] for line in listed.splitlines()] == [
        list(job.arguments) for job in plan(table, Options(tmp_path))
    ]


def test_a_chosen_job_brings_its_pre_training(tmp_path):
    options = Options(tmp_path, only=["wrn28_10-modgrad", "5way1shot"], changes={"rule.rank": 2})
    first, second = plan("modgrad", options)
    assert second.needs == first.folder and "--preset=pretrain" in first.arguments
    assert ["--config.rule.rank=2" in job.arguments for job in (first, second)] == [False, True]


def test_a_launcher_refuses_before_it_starts_but_still_lists(finished_run, tmp_path, capsys):
    command = ["reproduce", "tableC1", "--only=fc100", "--only=conv4-lapid-5way1", f"--workdir={tmp_path}"]
    assert cli.main(command) == 1 and "--data fc100=PATH" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    shutil.copytree(finished_run, tmp_path / "fc100-conv4-lapid-5way1shot-seed0")
    assert cli.main(command) == 1 and "holds a different run" in capsys.readouterr().err
    assert cli.main([*command, "--dry-run"]) == 0 and capsys.readouterr().out.startswith("lapid train")


def test_a_launcher_runs_skips_and_resumes(tmp_path):
    command = [ROOT / "launch/table6.sh", "--quick", "--only=conv4-maml", f"--workdir={tmp_path}"]
    assert "[2/2] lapid evaluate" in run(command, PATH=PATH).stderr
    assert [line["Method"] for line in read_table(tmp_path / "quick/report-table6")] == ["MAML", "MAML"]
    (results,) = tmp_path.glob("quick/*/results.json")
    before = json.loads(results.read_text())
    jobs = plan("table6", Options(tmp_path, only=["conv4-maml"], quick=True))
    assert [job.finished() for job in jobs] == [True, True]
    results.unlink()
    assert "is at step 2" in run(command, PATH=PATH).stderr
    assert json.loads(results.read_text()) == before
