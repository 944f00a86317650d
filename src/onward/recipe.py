"""A recipe: typed settings that know how to build their models and stages."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward.cluster.world import placement
from onward.engine.hardware import Hardware
from onward.errors import OnwardError
from onward.picture import Picture
from onward.plan import Stage, State
from onward.readers.weights import read_file
from onward.settings import Settings

Weights = dict[str, Tensor] | dict[str, dict[str, Tensor]]


class Recipe(Settings):
    """Subclass this, with your own settings as fields, and the `onward` command can train and use it.

    Every field is part of the experiment, with three conventions. The sections `eval` and `sample` are not. The keys
    `lr`, `*_lr` and, at the top level, `lr_*` are learning rates, which may change when a run continues. So may
    `data.path`.

    Only `state` and `stages` are needed. The methods for the other commands get the state on the device, in evaluation
    mode, without gradients.
    """

    def find_facts(self) -> dict[str, Any]:
        """What the models depend on that only data or a download can tell, such as class names, as JSON values."""
        return {}

    @cached_property
    def found_facts(self) -> dict[str, Any]:
        """The result of `find_facts`. Checkpoints hold it, so a trained model needs neither the data nor a download."""
        return self.find_facts()

    @cached_property
    def is_trained(self) -> bool:
        """True for every command but `train`. No step will be taken, so `stages` need not prepare its training data."""
        return False

    def own_device(self) -> torch.device:
        """Where this process computes: for fixed networks, such as a VAE, that do not belong in a checkpoint."""
        return Hardware.choose(self, placement()).device

    def state(self) -> State:
        """The models, by name, the main one first. The generators are seeded. No data should be read here."""
        raise OnwardError(f"{type(self).__name__} needs a method state(self) that returns its models by name.")

    def fill_first_weights(self, state: State) -> None:
        """Load pretrained weights, or fit some to the data. Called once, for a new run without `--weights`."""

    def weights_from(self, state: State, file: Path) -> Weights:
        """For `--weights FILE`: the main model's state dict, or several by name. Override it to read other layouts."""
        return read_file(file)

    def weights_of_run(self, state: State, weights: dict[str, Tensor], facts: dict[str, Any]) -> Weights:
        """For `--weights RUN`: the same, from that run's main model and found facts, which may name other classes."""
        return weights

    def stages(self, state: State) -> Stage | Sequence[Stage]:
        """The streams, phases, updates and evals that train `state`."""
        raise OnwardError(f"{type(self).__name__} needs a method stages(self, state) that returns a Stage or several.")

    def samples_from(self, state: State) -> Iterable[tuple[str, Picture]]:
        """For `onward sample`: named pictures."""
        raise OnwardError(
            f"{type(self).__name__} cannot sample. A generative recipe defines samples_from(self, state)."
        )

    def predictions_from(self, state: State, inputs: Sequence[Path], out: Path) -> Iterable[int]:
        """For `onward predict`: write files into the folder `out`, and yield how many more predictions are made."""
        raise OnwardError(
            f"{type(self).__name__} cannot predict. A recipe that can defines "
            "predictions_from(self, state, inputs, out)."
        )

    def export_folder(self, state: State, folder: Path) -> None:
        """For `onward export RUN FOLDER`: write the model into an empty folder, as another library loads it."""
        raise OnwardError(f"{type(self).__name__} exports no folder. Give a file that ends in .safetensors.")
