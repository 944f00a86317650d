"""One job of models.py, in each trainer. All get the same model, data, batch, optimizer and clipping.

Peers have their documented quick settings: no progress bar, a loss read every 50 steps, channels-last for images and,
on a GPU, bf16, loader workers and cuDNN's search. Compiled, the model and the loss are one graph.
"""

import contextlib
from unittest import mock

import models
import torch
from torch import nn
from torch.utils.data import DataLoader

STEPS = 100_000  # what each trainer is told. The stopwatch ends it sooner


def made(name, device, folder):
    torch.manual_seed(0)
    return getattr(models, name)(device == "cuda", folder)


class WithLoss(nn.Module):
    def __init__(self, job, mode):
        super().__init__()
        self.model, self.images = job.model, job.images
        self.loss = torch.compile(job.loss, mode=mode) if mode else job.loss

    def forward(self, batch):
        if self.images:
            batch = batch[0].contiguous(memory_format=torch.channels_last), batch[1]
        return self.loss(self.model, batch, "mean")


def peer(watch, folder, trainer, name, device, mode):
    job, gpu = made(name, device, folder), device == "cuda"
    job.model.to(device, memory_format=torch.channels_last if job.images else torch.preserve_format)
    torch.backends.cudnn.benchmark = True
    # On a CPU the cores are busy with arithmetic, and a worker made the JPEG job no quicker.
    workers = {"num_workers": 8, "pin_memory": True, "persistent_workers": True} if gpu else {}
    loader = DataLoader(job.data, job.batch_size, shuffle=True, drop_last=True, collate_fn=job.collate, **workers)
    watch.begin()
    TRAINERS[trainer](WithLoss(job, mode), job.optimizer(), loader, watch, device, folder)


def step(model, optimizer, batch, device):
    batch = torch.utils._pytree.tree_map(lambda tensor: tensor.to(device, non_blocking=True), batch)
    with torch.autocast("cuda", torch.bfloat16) if device == "cuda" else contextlib.nullcontext():
        loss = model(batch)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


def plain_loop(model, optimizer, loader, watch, device, folder):
    while True:
        for index, batch in enumerate(loader):
            watch.tick(loss := step(model, optimizer, batch, device))
            if index % 50 == 0:
                print(loss.item())


def ignite(model, optimizer, loader, watch, device, folder):
    from ignite.engine import Engine, Events

    engine = Engine(lambda _, batch: step(model, optimizer, batch, device).detach())
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: watch.tick(engine.state.output))
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=50), lambda: print(engine.state.output.item()))
    engine.run(loader, max_epochs=STEPS)


def accelerate(model, optimizer, loader, watch, device, folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(
        cpu=device == "cpu",
        mixed_precision="bf16" if device == "cuda" else "no",
        dataloader_config=DataLoaderConfiguration(non_blocking=True),
    )
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    while True:
        for index, batch in enumerate(loader):
            optimizer.zero_grad()
            accelerator.backward(loss := model(batch))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            watch.tick(loss)
            if index % 50 == 0:
                print(loss.item())


def trainer(model, optimizer, loader, watch, device, folder):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            self.last = model(inputs["batch"])
            return self.last

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            watch.tick(fitting.last)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=loader.batch_size,
        lr_scheduler_type="constant",
        logging_steps=50,
        logging_nan_inf_filter=False,  # which waits for the device at each step
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        accelerator_config={"non_blocking": True},
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        dataloader_drop_last=True,
        dataloader_num_workers=loader.num_workers,
        dataloader_persistent_workers=loader.persistent_workers,
    )
    fitting = Trainer(
        model,
        arguments,
        lambda rows: {"batch": loader.collate_fn(rows)},
        loader.dataset,
        optimizers=(optimizer, None),
        callbacks=[Tick()],
    )
    fitting.train()


def lightning(model, optimizer, loader, watch, device, folder):
    import beside
    from lightning import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            self.log("loss", loss := self.model(batch), batch_size=loader.batch_size)
            return loss

        def configure_optimizers(self):
            return optimizer

        def configure_gradient_clipping(self, *_, **__):  # Lightning's own refuses fused AdamW in bf16
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    beside.trainer(watch, folder, device, "bf16" if device == "cuda" else "fp32").fit(Module(), loader)


TRAINERS = {
    "plain loop": plain_loop,
    "Ignite": ignite,
    "Accelerate": accelerate,
    "Trainer": trainer,
    "Lightning": lightning,
}


def ticking(watch):
    """Onward has no callbacks, so the stopwatch is put around its step. Loading, seeding, logs and saves all count."""
    from onward.engine.step import Stepper

    take = Stepper.take

    def timed(self, pieces, index, meter):
        first = len(meter.unread)
        take(self, pieces, index, meter)
        _, _, names, row, _ = meter.unread[first]  # of the first phase
        watch.tick(lambda: row[0] / row[len(names)])

    return mock.patch.object(Stepper, "take", timed)


def onward_fit(watch, folder, name, device, settings):
    job = made(name, device, folder)
    watch.begin()
    import onward

    def loss(model, batch, of=job.loss):
        return onward.Mean(of(model, batch, "none"))

    settings = {"steps": STEPS, "clip": 1.0, "precision": "bf16" if device == "cuda" else "fp32"} | settings
    given = {"batch_size": job.batch_size, "collate": job.collate, "device": device, "out": f"{folder}/run"}
    with ticking(watch):
        onward.fit(job.model, loss, job.data, job.optimizer(), **given, **settings)


def onward_train(watch, folder, preset, overrides):
    """A recipe, on the command's own path."""
    from pathlib import Path

    from onward.config import Config
    from onward.configured import train_recipe

    with ticking(watch):
        train_recipe(Config().read(preset).override(overrides), "benchmark", Path(folder, "run"), None)
