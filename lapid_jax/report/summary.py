"""A result in words."""

import math

from lapid_jax.settings import Values


def format_score(metric: str, value: float | None, interval: float | None = None) -> str:
    """Accuracy in percent; anything else as it is."""
    if value is None or math.isnan(value):
        return "diverged"
    numbers = [value] if interval is None else [value, interval]
    return " ± ".join(f"{100 * x:.2f}" if metric == "accuracy" else f"{x:.4g}" for x in numbers)


def shape_label(protocol: Values) -> str:
    """Such as `5-way 1-shot`."""
    ways = f"{protocol['ways']}-way " if "ways" in protocol else ""
    return f"{'up to ' if protocol.get('vary') else ''}{ways}{protocol['shots']}-shot"


def protocol_label(protocol: Values) -> str:
    """The protocol's name, with all that sets a score apart from the standard one."""
    left_out = protocol.get("seen_classes_left_out")
    notes = {
        "released (classes drawn with replacement)": protocol["name"] == "released",
        "standard": protocol["name"] == "standard",
        f"ensemble of {protocol['models']}": protocol["models"] > 1,
        "one model": protocol["models"] == 1 and protocol["name"] == "released",
        f"{protocol.get('views')} views of each image": protocol.get("views", 1) > 1,
        "transductive": protocol.get("transductive"),
        "validation classes" if "ways" in protocol else "validation tasks": protocol["split"] == "val",
        f"pretrained {protocol['pretrained']}": protocol["pretrained"],
        "not Ravi and Larochelle's images": protocol.get("other_images"),
        "contaminated": protocol["contaminated"],
        f"{left_out} classes seen in training left out": left_out,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def caveats(results: Values) -> list[str]:
    """What went otherwise than the settings say."""
    steps, planned = results["trained_steps"], results["config"]["train"]["steps"]
    notes = {
        f"skipped {results['skipped_steps']} of {steps} training steps": results["skipped_steps"],
        f"adaptation diverged in {results.get('diverged')} of the episodes": results.get("diverged"),
        f"unfinished: trained for {steps} of {planned} steps": steps < planned,
        f"did not use the {' or '.join(results['started_afresh'])} of model.init_from": results[
            "started_afresh"
        ],
    }
    return [note for note, applies in notes.items() if applies]


def describe(results: Values) -> str:
    """What `lapid train` and `lapid evaluate` print."""
    metric, protocol = results["metric"], results["protocol"]
    steps = [format_score(metric, value) for value in results["per_step"]]
    unit = " %" if metric == "accuracy" else ""
    lines = [
        f"{results['method']} on {protocol['data']} {shape_label(protocol)}, "
        f"{results['episodes']} {protocol['split']} episodes; protocol: {protocol_label(protocol)}",
        f"{metric}: {format_score(metric, results[metric], results['ci95'])}{unit} (95% interval)",
        f"by inner step: {'  '.join(steps if len(steps) <= 12 else [*steps[:10], '…', steps[-1]])}",
    ]
    if "pixel_nearest_neighbour" in results:
        lines.append(
            f"pixel nearest neighbour: {format_score(metric, results['pixel_nearest_neighbour'])}{unit}"
        )
    return "\n".join([*lines, *caveats(results)])
