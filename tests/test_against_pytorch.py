import pytest
from helpers import ROOT


@pytest.mark.parametrize(
    ("model", "order", "variant"), [("conv4", 2, "func"), ("conv4", 1, "eager"), ("resnet12", 2, "eager")]
)
def test_loss_and_meta_gradient_match_an_independent_implementation(model, order, variant, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from cases import disagreement

    assert max(disagreement(model, order, variant)) < 1e-8
