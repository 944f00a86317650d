"""The repeated units of a model, which sharding and activation checkpointing both work on."""

from collections.abc import Iterator

from torch import nn

_HOLDERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # have no forward pass of their own


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The entries of the model's `Sequential`s and `ModuleList`s. One that is most of the model is opened in turn."""

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in filter(size, module.children()):
            if not isinstance(module, (nn.Sequential, *_HOLDERS)) or isinstance(child, _HOLDERS):
                yield from inside(child)
            else:
                yield from (2 * size(child) > whole and list(inside(child))) or [child]

    whole = size(model)
    return list(dict.fromkeys(inside(model)))
