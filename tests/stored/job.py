"""The job of the stored runs. Its source is part of their fingerprint, so it must not be edited."""

import random

import torch
from torch import nn

import onward


class Waves(torch.utils.data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index / 23, random.random()]), index


def loss(model, batch):
    x, index = batch
    return onward.Mean((model(x) - onward.keyed.normal(index, 3)).square())


def job(**settings):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8])
    options = {"steps": 12, "batch_size": 6, "log_every": 4, "eval_every": 5, "save_every": 5, "device": "cpu"}
    onward.fit(model, loss, Waves(), optimizer, scheduler=scheduler, validation=Waves(), ema=0.9, **options | settings)
