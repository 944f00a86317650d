"""`shard=true`: FSDP2 on the user's own modules and optimizers, and undoing it when the run ends."""

import contextlib
import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.optim import LBFGS, SGD, Adafactor, Optimizer, SparseAdam

from onward.blocks import blocks_of
from onward.cluster.world import World
from onward.errors import OnwardError


class _Root(nn.Module):
    """Runs a whole loss function as its forward pass, so that the loss may use parameters outside any block freely."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Shards:
    def __init__(self, modules: Sequence[nn.Module], world: World, device: torch.device) -> None:
        self.modules, self.world, self.device = modules, world, device
        self.root = _Root(modules)
        self.mesh = init_device_mesh(device.type, (world.size,))

    @contextlib.contextmanager
    def installed(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Afterwards the modules are plain again, with whole weights where they were before."""
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise OnwardError("shard=true needs a later torch, such as 2.14. Upgrade it, or leave out shard.")
        if whole := [o for o in optimizers if isinstance(o, Adafactor | LBFGS | SparseAdam)]:
            raise OnwardError(f"{type(whole[0]).__name__} needs whole tensors. Leave out shard, or use AdamW or SGD.")
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP_Root\) returned a view")  # none is changed
        layers = list(self.root.parts.modules())
        plain = [(type(layer), {k: copy.copy(v) for k, v in vars(layer).items() if "hook" in k}) for layer in layers]
        attributes = [set(vars(layer)) for layer in layers]
        places = [(layer, name, p) for layer in layers for name, p in layer._parameters.items() if p is not None]
        devices = {p: p.device for _, _, p in places}
        self._shard()
        shards = {p: layer._parameters[name] for layer, name, p in places if layer._parameters[name] is not p}
        for optimizer in optimizers:
            self._swap(optimizer, shards)
        for original in shards:
            original.data = original.new_empty(0)

        yield

        for original, shard in shards.items():
            original.data = shard.full_tensor().detach().to(devices[original])  # type: ignore[union-attr]
        for layer, name, original in places:
            layer._parameters[name] = original
        for layer, (kind, hooks), names in zip(layers, plain, attributes, strict=True):
            layer.__class__ = kind
            layer.__dict__ = {name: value for name, value in vars(layer).items() if name in names} | hooks
            _module_state_mapping.pop(layer, None)
        for original, device in devices.items():
            original.data = original.data.to(device)
        for module in self.modules:
            module.to(next((p.device for p in module.parameters()), self.device))
        for optimizer in optimizers:
            optimizer.state.clear()
            self._swap(optimizer, {shard: original for original, shard in shards.items()})

    def _shard(self) -> None:
        uses = Counter(p for _, p in self.root.named_parameters(remove_duplicate=False))
        scalars = {p for p in uses if not p.ndim}  # FSDP cuts along the first dimension
        for parameter in uses:
            parameter.data = parameter.data.contiguous()  # FSDP refuses channels-last weights
        for module in [*(block for model in self.modules for block in blocks_of(model)), self.root]:
            own = Counter(p for _, p in module.named_parameters(remove_duplicate=False))
            if module is self.root or all(uses[p] == count for p, count in own.items()):  # tied weights go to the root
                sharded = fully_shard(module, mesh=self.mesh, reshard_after_forward=True, ignored_params=scalars)
                # The engine has already divided by the global denominators.
                sharded.set_gradient_divide_factor(1.0)
                sharded.set_force_sum_reduction_for_comms(True)
                # Or processes that used different parameters would add up unrelated gradients.
                sharded.set_reduce_scatter_unused_params(True)

    def _swap(self, optimizer: Optimizer, new: dict[Any, Any]) -> None:
        for group in optimizer.param_groups:
            for old in (old for old in group["params"] if old in new and old in optimizer.state):
                optimizer.state[new[old]] = self.slots_for(new[old], optimizer.state.pop(old))
            group["params"] = [new.get(parameter, parameter) for parameter in group["params"]]
            # Multi-tensor kernels take no mix of sharded and plain tensors, and fused SGD no sharded ones.
            if len({isinstance(parameter, DTensor) for parameter in group["params"]}) > 1 or isinstance(optimizer, SGD):
                group.update({key: False for key in ("fused", "foreach") if key in group})

    def slots_for(self, parameter: Tensor, slots: dict[str, Any]) -> dict[str, Any]:
        """A parameter's optimizer state, of which only this process's rows are read."""

        def placed(value: Any) -> Any:
            if not hasattr(value, "shape"):
                return value
            if not (isinstance(parameter, DTensor) and tuple(value.shape) == parameter.shape):
                return value[:] if value.shape else value[()]
            each = math.ceil(len(parameter) / self.world.size)
            rows = value[self.world.rank * each : (self.world.rank + 1) * each].to(self.device, copy=True).contiguous()
            shape, stride = parameter.shape, parameter.stride()
            return DTensor.from_local(rows, self.mesh, [Shard(0)], run_check=False, shape=shape, stride=stride)

        return {name: placed(value) for name, value in slots.items()}
