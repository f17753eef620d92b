import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import PATH, ROOT, run
from PIL import Image

from lapid_jax import cli, run_folder, text
from lapid_jax.config import flatten, load_config, override, preset_changes
from lapid_jax.configs.tables import QUOTED_ONLY, TABLES
from lapid_jax.errors import UserError
from lapid_jax.report import report, rows
from lapid_jax.reproduce import Options, plan


def variant(finished_run, folder, changes, accuracy):
    """A copy of a run that claims other settings and another score."""
    shutil.copytree(finished_run, folder)
    config = run_folder.stored_form(override(run_folder.read_config(folder), changes))
    run_folder.write_json(folder / "config.json", config)
    results = run_folder.read_json(folder / "results.json")
    run_folder.write_json(folder / "results.json", results | {"config": config, "accuracy": accuracy})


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
    assert "train.steps=40, model.filters=8" in markdown
    report([tmp_path / "a"])
    assert "Trained steps: 40." in (tmp_path / "a/report/table.tex").read_text()
    assert r"=a_b\|\$\\x{" in markdown
    assert r"=a\_b\textbar{}\$\textbackslash{}x\{" in (tmp_path / "report/table.tex").read_text()
    for figure in ("accuracy", "training", "inner_steps", "tsne", "gains-1"):
        assert np.asarray(Image.open(tmp_path / f"report/{figure}.png").convert("L")).std() > 10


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
    return preset_changes(item.partition("=")[2] for item in rest if item.startswith("--preset")) | changes


@pytest.mark.parametrize("table", TABLES)
def test_each_table_plans_exactly_its_cells(table, tmp_path):
    trained, cells = {}, set()
    for job in plan(table, Options(tmp_path)):
        if job.arguments[0] == "train":
            config = trained[job.folder] = load_config(
                job.arguments[1].partition("=")[2], settings_of(job.arguments)
            )
            if config.problem == "supervised" and table == "modgrad":
                continue
            batches = ((3, 1), (3, 5)) if table == "modgrad" else ((4, 1), (2, 5))
            assert (config.train.meta_batch, config.episode.shots) in batches
            assert (config.model.name == "wrn28_10") == (Path(config.model.init_from) in trained)
        else:
            config = override(trained[job.folder], settings_of(job.arguments))
        cells.add(rows._cell(rows.Result(job.folder, {}, flatten(config), flatten(trained[job.folder]))))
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
