import pytest
from helpers import ROOT


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        (("conv4", 20, 3, 2, 2), "func"),
        (("conv4", 20, 3, 2, 1), "eager"),
        (("resnet12", 20, 3, 2, 2), "eager"),
        (("conv4", 20, 3, 2, 2, "modgrad"), "eager"),
        (("wrn28_10", 8, 3, 2, 2, "modgrad"), "eager"),
        (("sinusoid", "modgrad"), "func"),
        (("navigation", "lapid"), "func"),
        (("navigation", "modgrad"), "func"),
    ],
    ids=str,
)
def test_loss_and_meta_gradient_match_an_independent_implementation(case, variant, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from agreement import disagreement
    from cases import Images, Perceptron

    assert disagreement((Images if len(case) > 2 else Perceptron)(*case), variant) < 1e-8
