"""Dilated encoders from timm, and starting weights for an encoder or a head."""

import difflib
import logging
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onward import OnwardError
from onward.readers.extras import first_line, optional
from onward.readers.weights import read_file, require_fit
from onward.recipes.segmentation.config import Encoder

#: CSAIL's ResNets are timm's with a stem of three convolutions, 64, 64 and 128 wide.
DEEP_STEM = {f"resnet{depth}dilated": f"resnet{depth}" for depth in (18, 50, 101)}

_STEM_NAMES = {"conv1": "conv1.0", "bn1": "conv1.1", "conv2": "conv1.3", "bn2": "conv1.4", "conv3": "conv1.6"}
_STEM_NAMES |= {"bn3": "bn1"}
_CSAIL_STATISTICS = ("_tmp_running_mean", "_tmp_running_var", "_running_iter")


def build(settings: Encoder, pretrained: bool = False) -> Any:
    """It returns the features of its last two stages."""
    timm = optional("timm", "segmentation")
    name = settings.name.lower().removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    options: dict[str, Any] = {"out_indices": (-2 - settings.drop_stages, -1 - settings.drop_stages)}
    if name in DEEP_STEM:
        name, options = DEEP_STEM[name], options | {"stem_type": "deep", "stem_width": 64, "zero_init_last": False}
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, [*DEEP_STEM, *timm.list_models()], n=1)
        remedy = f"Did you mean {close[0]}?" if close else "timm.list_models() names them all."
        raise OnwardError(f"encoder.name: timm has no {name!r}. {remedy}")
    options |= {"output_stride": settings.stride} if settings.stride < 32 else {}
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of the layers that are left out
    try:
        return timm.create_model(name, pretrained, features_only=True, **options)
    except Exception as error:  # each family refuses in its own way, and the hub's client in others
        cause = first_line(error)
        if pretrained:
            remedy = "Give a file as encoder.weights, or set encoder.pretrained=false."
            raise OnwardError(f"encoder.name: cannot get the weights of {name}: {cause}. {remedy}") from None
        raise OnwardError(
            f"encoder.name: timm cannot build {name} with encoder.stride={settings.stride} and encoder.drop_stages="
            f"{settings.drop_stages}: {cause}. ResNets, RegNets, EfficientNets and ConvNeXts can be dilated."
        ) from None


def first_weights(encoder: nn.Module, settings: Encoder) -> dict[str, Tensor]:
    if settings.weights:
        return from_file(encoder, "encoder", Path(settings.weights).expanduser())
    if settings.pretrained and settings.name.lower() in DEEP_STEM:
        raise OnwardError(
            f"encoder.name={settings.name} has no weights to download. Give one of CSAIL's files as encoder.weights, "
            "or set encoder.pretrained=false."
        )
    return (build(settings, pretrained=True) if settings.pretrained else encoder).state_dict()


def from_file(module: nn.Module, part: str, path: Path) -> dict[str, Tensor]:
    """The state dict of the encoder or the head: from CSAIL's files, timm's, or one that `onward export` wrote."""
    if not path.is_file():
        raise OnwardError(f"{part}.weights: {path} is not a file. Give one; `onward export` makes it from a run.")
    given = {key.removeprefix("module."): value for key, value in read_file(path).items()}
    given = {key.removeprefix(f"{part}."): v for key, v in given.items() if key.startswith(f"{part}.")} or given
    remedy = "Set encoder.name and encoder.drop_stages to match."
    if part == "head":
        remedy = "Set head.kind and its sizes to match. For other classes, start from the run itself, with --weights."
    if "conv3.weight" in given:
        given = {re.sub(r"^\w+", lambda name: _STEM_NAMES.get(name[0], name[0]), key): v for key, v in given.items()}
        remedy = f"They are CSAIL's, so set encoder.name to one of {', '.join(DEEP_STEM)}."
    own = module.state_dict()
    tops = {key.partition(".")[0] for key in own}
    # timm may flatten its stages, as in stages_0. What lies after the last one used, such as fc, has no place here.
    given = {key if key.partition(".")[0] in tops else key.replace(".", "_", 1): v for key, v in given.items()}
    given = {key: value for key, value in given.items() if key.partition(".")[0] in tops}
    given = {key: value for key, value in given.items() if not key.endswith(_CSAIL_STATISTICS)}
    given = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")} | given
    require_fit({part: own}, {part: given}, path, remedy)
    return given
