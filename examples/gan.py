"""A GAN that learns a ring, with a lazy R1 penalty and an EMA of the generator."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import onward
from onward import Mean, Phase, Seeds, Stage, Stream, keyed

torch.manual_seed(0)
ring = F.normalize(torch.randn(8192, 2)) * 2 + 0.05 * torch.randn(8192, 2)
G, D = (
    nn.Sequential(nn.Linear(a, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, b))
    for a, b in [(8, 2), (2, 1)]
)
G_ema = copy.deepcopy(G)
g_opt, d_opt = (torch.optim.Adam(net.parameters(), lr=3e-3, betas=(0.0, 0.99)) for net in (G, D))


def d_loss(state, batch):
    fake = G(keyed.normal(batch["seeds"], 8, salt=0)).detach()
    return {"real": Mean(F.softplus(-D(batch["real"]))), "fake": Mean(F.softplus(D(fake)))}


def r1(state, batch):
    return Mean(torch.func.grad(lambda x: D(x).sum())(batch["real"]).square().sum(1), weight=0.1)


def g_loss(state, batch):
    return Mean(F.softplus(-D(G(keyed.normal(batch["seeds"], 8, salt=1)))))


stage = Stage(
    state={"G": G, "D": D, "G_ema": G_ema},
    data={"real": Stream(ring), "seeds": Stream(Seeds())},
    phases=[Phase(d_loss, d_opt), Phase(r1, d_opt, every=8), Phase(g_loss, g_opt)],
    updates=[onward.ema(G, G_ema, decay=0.98)],
)
onward.train(stage, steps=1000, batch_size=128)
radii = G_ema.cpu()(torch.randn(1000, 8)).norm(dim=1)
print(f"Radius: {radii.mean():.2f} ± {radii.std():.2f}, where the data has 2.00 ± 0.05")
