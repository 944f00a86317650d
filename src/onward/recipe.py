"""A recipe: typed settings that know how to build their models and stages."""

from collections.abc import Iterable, Sequence

from onward.errors import OnwardError
from onward.picture import Picture
from onward.plan import Stage, State
from onward.settings import Settings


class Recipe(Settings):
    """Subclass this, with your own settings as fields, and the `onward` command can train, evaluate and sample it.

    Every field is part of the experiment, with three conventions. The sections `eval` and `sample` are not. The keys
    `lr`, `*_lr` and, at the top level, `lr_*` are learning rates, which may change when a run continues. So may
    `data.path`.
    """

    def state(self) -> State:
        """The models, by name, the main one first. The generators are seeded. No data should be read here."""
        raise OnwardError(f"{type(self).__name__} needs a method state(self) that returns its models by name.")

    def stages(self, state: State) -> Stage | Sequence[Stage]:
        """The streams, phases, updates and evals that train `state`."""
        raise OnwardError(f"{type(self).__name__} needs a method stages(self, state) that returns a Stage or several.")

    def samples_from(self, state: State) -> Iterable[tuple[str, Picture]]:
        """For `onward sample`: named pictures. The state is on the device, in evaluation mode, without gradients."""
        raise OnwardError(
            f"{type(self).__name__} cannot sample. A generative recipe defines samples_from(self, state)."
        )
