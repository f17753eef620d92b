"""The same as `predict`, for the pretrained ResNets. One rule serves them all."""

from lapid_jax.configs import predict


def get_config() -> dict[str, object]:
    readouts = ("2max", "2std", "2x3", "3max", "3std", "3x1", "3x3", "4max", "4x1")
    return predict.get_config() | {"model": {"name": "timm/resnet18.a1_in1k", "readouts": readouts}}
