"""Weights in GenForce's and NVIDIA's key layouts, renamed to ours, and the network that a set of weights implies."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward import OnwardError
from onward.readers.weights import read_models

Weights = dict[str, Tensor]

_NAMES = {
    "generator": ("generator", "G", "g"),
    "ema": ("ema", "generator_smooth", "G_ema", "g_ema"),
    "discriminator": ("discriminator", "D", "d"),
    "encoder": ("encoder",),
}
_FILTERS = (".kernel", "resample_filter")
_FUSED_FROM = 10  # GenForce's first layer at 128 pixels, from which on its kernels are stored turned


def models_in(path: Path) -> dict[str, Weights]:
    """By our names and with our keys, from a run, a checkpoint, a file of several models, or a file of one."""
    flat = {
        re.sub(r"(?<![^.])(models|module|state_dict)\.", "", key): value for key, value in read_models(path).items()
    }
    found: dict[str, Weights] = {}
    for own, names in _NAMES.items():
        for name in names:
            found[own] = found.get(own) or {k[len(name) + 1 :]: v for k, v in flat.items() if k.startswith(f"{name}.")}
    if not any(found.values()):
        tops = {key.partition(".")[0] for key in flat}
        judges = bool(tops & {"b4", "input0", "inputs"})
        if not (judges or tops & {"fpn", "synthesis"}):
            raise OnwardError(
                f"{path} has the keys {sorted(tops)[:8]}, but no StyleGAN. Give one state dict, or several under "
                f"{', '.join(name for names in _NAMES.values() for name in names)}."
            )
        found = {"encoder" if "fpn" in tops else "discriminator" if judges else "generator": flat}
    renamed = {"generator": generator, "ema": generator, "discriminator": discriminator, "encoder": dict}
    try:
        found = {name: renamed[name](weights) for name, weights in found.items() if weights}  # type: ignore[operator]
    except (LookupError, ValueError):
        raise OnwardError(f"{path} lacks part of a network. Give a whole state dict, GenForce's or NVIDIA's.") from None
    if "w_avg" in found.get("generator", {}) and not found.get("ema", {}).get("w_avg", torch.ones(())).any():
        found["ema"]["w_avg"] = found["generator"]["w_avg"]  # GenForce's average never gets one
    return found


def _renamed(weights: Mapping[str, Tensor], rules: Mapping[str, str | Callable[[re.Match[str]], str]]) -> Weights:
    """By the first rule that fits the start of a key."""
    result = {}
    for key, value in weights.items():
        pattern = next((pattern for pattern in rules if re.match(pattern, key)), None)
        if not key.endswith(_FILTERS):
            result[re.sub(f"^{pattern}", rules[pattern], key) if pattern else key] = value
    return result


def generator(weights: Weights) -> Weights:
    if "synthesis.b4.const" in weights:
        weights = _as_genforce(weights)
    if "truncation.w_avg" not in weights:
        return weights
    first = "synthesis.layer0.const" in weights
    weights = _renamed(
        weights,
        {
            r"mapping\.dense(\d+)": r"mapping.layers.\1",
            r"mapping\.(?=label_weight|embed)|truncation\.|synthesis\.(?=lod)": "",
            r"synthesis\.early_layer\.": "synthesis.",
            r"synthesis\.layer0\.const": "synthesis.layers.0.weight",
            r"synthesis\.layer(\d+)\.style": lambda m: f"affines.{int(m[1]) if first else (3 * int(m[1]) + 1) // 2}",
            r"synthesis\.output(\d+)\.style": lambda m: f"affines.{3 * int(m[1]) + 1}",
            r"synthesis\.layer(\d+)\.(apply_noise\.weight|noise_strength)": r"synthesis.layers.\1.noise_gain",
            r"synthesis\.layer(\d+)\.(apply_noise\.)?noise$": r"noise.\1",
            r"synthesis\.(layer|output)(\d+)": r"synthesis.\1s.\2",
        },
    )
    count = sum(key.startswith("noise.") for key in weights)
    weights["noise"] = torch.cat([weights.pop(f"noise.{i}").flatten() for i in range(count)])
    for i in range(_FUSED_FROM, count if first else 0, 2):
        key = f"synthesis.layers.{i}.weight"
        weights[key] = weights[key].flip(2, 3)
    return {"lod": torch.zeros(())} | weights


def _as_genforce(weights: Weights) -> Weights:
    weights = dict(weights)
    weights["synthesis.b4.const"] = weights["synthesis.b4.const"][None]
    for key, value in weights.items():
        if key.endswith("conv0.weight"):
            weights[key] = value.flip(2, 3)
        elif key.endswith("affine.bias"):
            weights[key] = value - 1
    parts = {"affine": "style", "noise_const": "noise"}
    weights = {".".join(parts.get(part, part) for part in key.split(".")): value for key, value in weights.items()}
    return _renamed(
        weights,
        {
            r"mapping\.fc": "mapping.dense",
            r"mapping\.w_avg": "truncation.w_avg",
            r"synthesis\.b4\.const": "synthesis.early_layer.const",
            r"synthesis\.b(\d+)\.conv(\d)": lambda m: f"synthesis.layer{2 * int(m[1]).bit_length() - 7 + int(m[2])}",
            r"synthesis\.b(\d+)\.torgb": lambda m: f"synthesis.output{int(m[1]).bit_length() - 3}",
        },
    )


def discriminator(weights: Weights) -> Weights:
    if "b4.out.weight" in weights:
        ends, convs = {"conv": "conv", "fc": "dense", "out": "score"}, ("first", "second")
        return _renamed(
            weights,
            {
                r"b4\.(conv|fc|out)": lambda m: ends[m[1]],
                r"b(\d+)\.fromrgb": r"inputs.\1",
                r"b(\d+)\.conv([01])": lambda m: f"blocks.{m[1]}.{convs[int(m[2])]}",
                r"b(\d+)\.skip": r"blocks.\1.skip",
                r"mapping\.embed": "embed",
                r"mapping\.fc(\d+)": r"mapping.layers.\1",
            },
        )
    if "input0.weight" not in weights:
        return weights
    blocks = (sum(bool(re.fullmatch(r"layer\d+\.weight", key)) for key in weights) - 3) // 2
    sides = [4 << blocks >> k for k in range(blocks + 1)]
    layers = [f"blocks.{side}.{name}" for side in sides[:-1] for name in ("first", "second")] + [
        "conv",
        "dense",
        "score",
    ]
    return _renamed(
        {key: value for key, value in weights.items() if key != "lod"},
        {
            r"input(\d+)": lambda m: f"inputs.{sides[int(m[1])]}",
            r"skip_layer(\d+)": lambda m: f"blocks.{sides[int(m[1])]}.skip",
            r"layer(\d+)": lambda m: layers[int(m[1])],
        },
    )


def described(generator: Weights, discriminator: Weights) -> dict[str, Any]:
    """The side, channels, classes and `network` settings of models with these weights."""
    outputs = [generator[key] for key in generator if re.fullmatch(r"synthesis\.outputs\.\d+\.weight", key)]
    widths, side = sorted(output.shape[1] for output in outputs), 2 << len(outputs)
    style, inputs = generator["mapping.layers.0.weight"].shape
    embed, joined = generator.get("embed.weight"), generator.get("label_weight")
    network = {
        "version": 2 if "synthesis.const" in generator else 1,
        "base": widths[0] * side,
        "widest": discriminator["dense.weight"].shape[0] if discriminator else widths[-1],
        "latent": inputs - style if embed is not None else inputs // (1 if joined is None else 2),
        "style": style,
        "mapping_layers": sum(key.startswith("mapping.") for key in generator) // 2,
        "skips": not discriminator or any(".skip." in key for key in discriminator),
        "conditioning": "ada" if joined is None else "genforce",
        "label_layers": sum(key.startswith("mapping.") for key in discriminator) // 2 or 8,
    }
    classes = embed.shape[1] if embed is not None else 0 if joined is None else len(joined)
    return {"side": side, "channels": len(outputs[0]), "classes": classes, "network": network}
