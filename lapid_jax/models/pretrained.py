"""Pretrained backbones from Hugging Face, or from a folder holding the same `model.safetensors`."""

import contextlib
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from flax import traverse_util

from lapid_jax.errors import UserError, some
from lapid_jax.weights import Arrays, Weights

WEIGHTS_FILE = "model.safetensors"
MEAN, STD, IMAGE_SIZE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224
"""The input that all of these weights expect."""

_RESNETS = {(8, False): "resnet18", (16, False): "resnet34", (16, True): "resnet50"}
_UNNEEDED = re.compile(r"fc\.(weight|bias)|.*\.num_batches_tracked|embeddings\.mask_token")
_SIZES = {"resnet18": 11_176_512, "resnet34": 21_284_672, "resnet50": 23_508_032, "dinov2_small": 22_055_808}
_NORM_PARTS = {
    "weight": ("backbone", "scale"),
    "bias": ("backbone", "bias"),
    "running_mean": ("stats", "mean"),
    "running_var": ("stats", "variance"),
}


class Pretrained(NamedTuple):
    """A name in `BACKBONES`, and its `"backbone"` parameters and `"stats"`."""

    name: str
    revision: str
    """The commit on Hugging Face, or a folder's checksum."""
    backbone: str
    weights: Weights


def _check_architecture(source: str, name: str) -> None:
    """Some of timm's variants compute other features from the very same tensors."""
    if name not in _RESNETS.values():
        raise UserError(
            f"{source} is a {name}, and of timm's models only {', '.join(_RESNETS.values())} are supported"
        )


class _Tensors(dict[str, np.ndarray]):
    """Remembers which have been read."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self.unread = {name for name in arrays if not _UNNEEDED.fullmatch(name)}

    def __getitem__(self, name: str) -> np.ndarray:
        self.unread.discard(name)
        return super().__getitem__(name)


def _locate(source: str, revision: str | None) -> Path:
    if Path(source).is_dir():
        with contextlib.suppress(OSError, json.JSONDecodeError, KeyError):  # Only timm's folders say.
            _check_architecture(source, json.loads(Path(source, "config.json").read_bytes())["architecture"])
        return Path(source, WEIGHTS_FILE)
    # Anything else is a mistyped path, whose name should not be sent to a server.
    if not re.fullmatch(r"(timm|facebook)/[\w.-]+", source):
        raise UserError(
            f"{source} does not exist, and is not a timm/ or facebook/ model on Hugging Face, "
            "such as timm/resnet18.a1_in1k"
        )
    if source.startswith("timm/"):
        _check_architecture(source, source.removeprefix("timm/").partition(".")[0])
    import huggingface_hub  # Slow to import, and only this needs it.

    cached = huggingface_hub.try_to_load_from_cache(source, WEIGHTS_FILE, revision=revision)
    try:
        return Path(
            cached
            if isinstance(cached, str)
            else huggingface_hub.hf_hub_download(source, WEIGHTS_FILE, revision=revision)
        )
    except Exception as error:  # The client's failures share no base class.
        reason = str(error).splitlines()[0]
        raise UserError(
            f"cannot download {source} ({reason}); a folder with its {WEIGHTS_FILE} works too"
        ) from error


def _resnet(tensors: Arrays) -> tuple[str, Arrays]:
    layers = {"stem": ("conv1", "bn1")}
    for name in tensors:
        if match := re.fullmatch(r"(layer(\d)\.(\d+))\.(?:conv(\d)|downsample\.0)\.weight", name):
            prefix, stage, index, number = match.groups()
            parts = (f"conv{number}", f"bn{number}") if number else ("downsample.0", "downsample.1")
            ours = f"block{stage}_{index}/{f'conv{number}' if number else 'shortcut'}"
            layers[ours] = (f"{prefix}.{parts[0]}", f"{prefix}.{parts[1]}")
    flat = {}
    for ours, (conv, norm) in layers.items():
        flat[f"backbone/{ours}/kernel"] = tensors[f"{conv}.weight"].transpose(2, 3, 1, 0)
        flat |= {
            f"{part}/{ours}/{leaf}": tensors[f"{norm}.{theirs}"]
            for theirs, (part, leaf) in _NORM_PARTS.items()
        }
    return _RESNETS[sum(name.endswith("/conv1") for name in layers), "block1_0/conv3" in layers], flat


def _dinov2(tensors: Arrays) -> tuple[str, Arrays]:
    positions, projection = (
        tensors["embeddings.position_embeddings"][0],
        "embeddings.patch_embeddings.projection",
    )
    flat = {
        "class_token": tensors["embeddings.cls_token"].reshape(384) + positions[0],
        "positions": positions[1:].reshape(37, 37, 384),
        "embed/kernel": tensors[f"{projection}.weight"].transpose(2, 3, 1, 0).reshape(-1, 384),
        "embed/bias": tensors[f"{projection}.bias"],
    }
    layers = {"norm": "layernorm"}
    inside = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
    inside |= {
        "output": "attention.output.dense",
        "fc1": "mlp.fc1",
        "fc2": "mlp.fc2",
        "norm1": "norm1",
        "norm2": "norm2",
    }
    for index in range(12):
        block, prefix = f"block{index + 1}", f"encoder.layer.{index}"
        layers |= {f"{block}/{ours}": f"{prefix}.{theirs}" for ours, theirs in inside.items()}
        flat |= {f"{block}/scale{n}": tensors[f"{prefix}.layer_scale{n}.lambda1"] for n in (1, 2)}
    for ours, theirs in layers.items():
        flat[f"{ours}/{'scale' if 'norm' in ours else 'kernel'}"] = tensors[f"{theirs}.weight"].T
        flat[f"{ours}/bias"] = tensors[f"{theirs}.bias"]
    return "dinov2_small", {f"backbone/{name}": array for name, array in flat.items()}


def load_pretrained(source: str, revision: str | None = None) -> Pretrained:
    """Loads timm's ResNet-18, 34 or 50, or `facebook/dinov2-small`, by name and commit or from a folder."""
    path = _locate(source, revision)
    if not path.is_file():
        raise UserError(f"{source} is not a run folder, and has no {WEIGHTS_FILE}")
    try:
        tensors = _Tensors(safetensors.numpy.load_file(path))
        backbone, flat = (_dinov2 if "embeddings.cls_token" in tensors else _resnet)(tensors)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise UserError(
            f"{path} is not a whole timm ResNet-18, 34 or 50, or DINOv2-small ({error})"
        ) from error
    if tensors.unread:
        raise UserError(
            f"{path} has tensors that {backbone} would not use: {some(sorted(tensors.unread), 3)}"
        )
    if sum(array.size for name, array in flat.items() if name.startswith("backbone/")) != _SIZES[backbone]:
        raise UserError(f"{path} has the layers of {backbone}, but not its widths")
    arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in flat.items()}
    name, revision = source, path.parent.name
    if Path(source).is_dir():
        with path.open("rb") as file:
            name, revision = (
                Path(source).absolute().name,
                f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}",
            )
    return Pretrained(name, revision, backbone, {"stats": {}} | traverse_util.unflatten_dict(arrays, sep="/"))
