import numpy as np
import pytest

from lapid_jax import cli, run_folder
from lapid_jax.config import load_config
from lapid_jax.config_file import code_digest
from lapid_jax.data.images import ImageShape
from lapid_jax.data.sources import Division, Given
from lapid_jax.errors import UserError


def config_file(folder, settings, code=""):
    (folder / "mine.py").write_text(f"{code}\ndef get_config():\n    return {settings!r}\n")
    return str(folder / "mine.py")


def test_a_file_builds_on_a_named_config_and_brings_its_own_keys(tmp_path):
    code = "from lapid_jax import rules\nrules.RULES['keyed'] = lambda beta, sizes, mix: rules.sgd()"
    extra = {"beta": 0.5, "sizes": [1, 2], "mix": (1, 0.5)}
    file = config_file(tmp_path, {"base": "sinusoid", "rule.name": "keyed", "extra": extra}, code)
    config = load_config(file, {"extra.beta": "-1", "extra.sizes": "3"})
    assert config.problem == "regression" and config.extra.to_dict() == {
        "beta": -1.0,
        "sizes": (3,),
        "mix": (1, 0.5),
    }
    assert run_folder.from_stored_form(run_folder.stored_form(config), tmp_path) == config
    with pytest.raises(UserError, match=r"did you mean 'extra\.beta'"):
        load_config(file, {"extra.beat": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "must return a dict"),
        ({"base": "glyph"}, "did you mean 'glyphs'"),
        ({"extra.x": None}, "must be a number"),
        ({"extra.steps": 3}, "argument for extra.steps"),
    ],
)
def test_mistakes_in_a_file_are_named(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_config(config_file(tmp_path, settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"extra.flor": 1.0}, "extra.flor"),
        ({"model.name": "plain"}, "must subclass"),
        ({"model.name": "dropping"}, "cannot use dropout"),
        ({"rule.name": "bare"}, "rules.fixed"),
    ],
)
def test_mistakes_in_own_pieces_are_named(settings, message, tmp_path, capsys):
    code = """
import flax.linen as nn, optax
from lapid_jax.extend import BACKBONES, RULES, Backbone
class Dropping(Backbone):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=False)(nn.Dense(3)(x.mean((1, 2))))
BACKBONES["dropping"] = Dropping
BACKBONES["plain"] = lambda: nn.Dense(3)
RULES["bare"] = lambda floor=0.1: optax.sgd(floor)
"""
    assert (
        cli.main(["train", f"--config={config_file(tmp_path, settings, code)}", f"--workdir={tmp_path}/run"])
        == 1
    )
    assert message in capsys.readouterr().err


def test_the_digest_follows_code_and_its_neighbours_but_not_settings_or_comments(tmp_path):
    def digest(settings, code, neighbour="def f(x):\n    return x"):
        (tmp_path / "beside_mine.py").write_text(neighbour)
        config_file(tmp_path, settings, code)
        return code_digest(tmp_path / "mine.py")

    first = digest({}, "from beside_mine import f")
    assert load_config(str(tmp_path / "mine.py")).code == first
    assert (
        digest({"seed": 1}, '"""Why."""\nfrom beside_mine import f  # Why.\nif __name__ == "__main__": f(1)')
        == first
    )
    assert digest({}, "from beside_mine import f", "def f(x):\n    return -x") not in (first, "")
    (tmp_path / "optax").mkdir()
    (tmp_path / "optax/setup.py").write_text("def main(): ...")
    assert digest({"seed": 1}, "import optax") == ""


def test_each_file_gets_its_own_neighbours(tmp_path):
    for seed in (1, 2):
        (tmp_path / f"{seed}/own_package").mkdir(parents=True)
        (tmp_path / f"{seed}/own_package/part.py").write_text(f"def seed():\n    return {seed}")
        file = tmp_path / f"{seed}/mine.py"
        file.write_text("from own_package.part import seed\ndef get_config():\n    return {'seed': seed()}")
        assert load_config(str(file)).seed == seed
    assert code_digest(tmp_path / "1/mine.py") != code_digest(file)


def test_a_configs_own_preset_gives_way_to_the_users(tmp_path):
    file = config_file(tmp_path, {"base": "cifar_fs", "model.filters": 7})
    assert [load_config(name).train.muon for name in ("cifar_fs", file)] == [14, 14]
    assert load_config(file).model.filters == 7
    for name in ("cifar_fs", file):
        plain = load_config(name, presets=["maml"])
        assert (plain.train.muon, plain.model.adapt, plain.rule.learning_rate) == (0, ("*",), 0.01)


def test_a_runs_own_config_resumes_it(finished_run, capsys):
    assert cli.main(["train", f"--config={finished_run}/config.json"]) == 0
    assert "finished already" in capsys.readouterr().err


def test_a_given_source_keeps_its_splits_apart_and_is_never_stale():
    def opened(given):
        return Given("mine", given).open(ImageShape(4, 1), Division(0, 2))

    pixels = np.random.default_rng(0).integers(0, 256, (6, 3, 4, 4), np.uint8)
    given = {
        split: {2 * i + j: pixels[2 * i + j] for j in (0, 1)}
        for i, split in enumerate(("train", "val", "test"))
    }
    assert opened(given)["test"].names == ["4", "5"]
    pixels[5] = 255 - pixels[5]
    assert sorted(map(bytes, opened(given)["test"].images[3:])) == sorted(map(bytes, pixels[5]))
    given["train"][5] = pixels[5]
    with pytest.raises(UserError, match="class 5 twice"):
        opened(given)
    with pytest.raises(UserError, match="must give"):
        opened({"training": {"a": pixels[0]}})
