"""What the recipes' baselines share: Lightning, with the stopwatch of race.py."""

import importlib

import lightning
import torch

from onward.config import Config


def trainer(watch, folder, device, precision, clip=None):
    class Tick(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            watch.tick(outputs["loss"])

    return lightning.Trainer(
        max_epochs=-1,
        gradient_clip_val=clip,
        accelerator=device,
        devices=1,
        precision="bf16-mixed" if precision == "bf16" else "32-true",
        default_root_dir=folder,
        callbacks=[Tick()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def fit_with_lightning(module, loaders, recipe, watch, folder):
    if watch.mode:
        module.loss = torch.compile(module.loss, mode=watch.mode)
    trainer(watch, folder, recipe.device, recipe.precision, recipe.clip).fit(module, loaders)


def loader(dataset, batch_size, recipe, **options):
    """On a CPU the cores are busy with arithmetic, so Onward uses no workers there either."""
    workers = {"num_workers": 8, "pin_memory": True, "persistent_workers": True} if recipe.device == "cuda" else {}
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**6)
    return torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler, **workers, **options)


def baseline(watch, folder, preset, overrides, channels_last, mode):
    """The `with_lightning` of the file that is named after the preset's recipe."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    watch.mode = mode
    module = importlib.import_module(preset.partition("/")[0])
    module.with_lightning(layout, Config().read(preset).override(overrides), watch, folder)
