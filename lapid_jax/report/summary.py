"""A result in words."""

import math
from collections.abc import Mapping
from typing import Any


def format_score(metric: str, value: float | None, interval: float | None = None) -> str:
    """Accuracy in percent; anything else as it is."""
    if value is None or math.isnan(value):
        return "diverged"
    numbers = [value] if interval is None else [value, interval]
    return " ± ".join(f"{100 * x:.2f}" if metric == "accuracy" else f"{x:.4g}" for x in numbers)


def shape_label(protocol: Mapping[str, Any]) -> str:
    """Such as `5-way 1-shot`."""
    ways = f"{protocol['ways']}-way " if "ways" in protocol else ""
    return f"{ways}{protocol['shots']}-shot"


def protocol_label(protocol: Mapping[str, Any]) -> str:
    """The protocol's name, with all that sets a score apart from the standard one."""
    notes = {
        "released (classes drawn with replacement)": protocol["name"] == "released",
        "standard": protocol["name"] == "standard",
        f"ensemble of {protocol['models']}": protocol["models"] > 1,
        "one model": protocol["models"] == 1 and protocol["name"] == "released",
        f"{protocol.get('views')} views of each image": protocol.get("views", 1) > 1,
        "transductive": protocol.get("transductive"),
        "validation classes" if "ways" in protocol else "validation tasks": protocol["split"] == "val",
        f"pretrained {protocol['pretrained']}": protocol["pretrained"],
        "contaminated": protocol["contaminated"],
        f"{protocol.get('seen_classes_left_out')} classes seen in training left out": protocol.get(
            "seen_classes_left_out"
        ),
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def describe(results: Mapping[str, Any]) -> str:
    """What `lapid train` and `lapid evaluate` print."""
    metric, protocol = results["metric"], results["protocol"]
    steps = [format_score(metric, value) for value in results["per_step"]]
    unit = " %" if metric == "accuracy" else ""
    lines = [
        f"{protocol['data']} {shape_label(protocol)}, {results['episodes']} {protocol['split']} episodes; "
        f"protocol: {protocol_label(protocol)}",
        f"{metric}: {format_score(metric, results[metric], results['ci95'])}{unit} (95% interval)",
        f"by inner step: {'  '.join(steps if len(steps) <= 12 else [*steps[:10], '…', steps[-1]])}",
    ]
    if "pixel_nearest_neighbour" in results:
        lines.append(
            f"pixel nearest neighbour: {format_score(metric, results['pixel_nearest_neighbour'])}{unit}"
        )
    if results.get("diverged"):
        lines.append(f"adaptation diverged in {results['diverged']} of the episodes")
    if results["trained_steps"] < results["config"]["train"]["steps"]:
        lines.append(
            f"unfinished: trained for {results['trained_steps']} of {results['config']['train']['steps']} steps"
        )
    return "\n".join(lines)
