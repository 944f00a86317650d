"""StyleGAN2 beside the method written plainly in Lightning.

The baseline is the paper's form: a kernel for each sample in one grouped convolution, filters as depthwise
convolutions, and penalties by `create_graph`. It has fused Adam, takes no gradient that it does not use, shares the
recipe's augmentation, and is timed with its discriminator in both memory formats. Penalties come at the same
intervals, and the timed steps are a whole number of them.
"""

import copy
import math
from functools import partial

import beside
import lightning
import torch
import torch.nn.functional as F
from torch import nn

from onward.generative.warp import Warp
from onward.recipes.stylegan import augment


def activate(x):
    return F.leaky_relu(x, 0.2) * math.sqrt(2)


class Filter(nn.Module):
    def __init__(self, channels, gain=1):
        super().__init__()
        line = torch.tensor([1.0, 3, 3, 1])
        self.register_buffer("kernel", (line[:, None] * line * gain / 64).repeat(channels, 1, 1, 1))

    def forward(self, x, padding, stride=1):
        return F.conv2d(x, self.kernel, None, stride, padding, groups=len(self.kernel))


class Layer(nn.Module):
    def __init__(self, outputs, *inputs, rate=1, bias=0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, *inputs) / rate)
        self.bias = None if bias is None else nn.Parameter(torch.full([outputs], float(bias)))
        self.rate, self.scale = rate, rate / math.sqrt(math.prod(inputs))

    def forward(self, x, **options):
        apply = F.linear if x.ndim == 2 else F.conv2d
        return apply(x, self.weight * self.scale, None if self.bias is None else self.bias * self.rate, **options)


class Modulated(Layer):
    def __init__(self, outputs, inputs, size, style, up=False):
        super().__init__(outputs, inputs, size, size)
        self.affine, self.noise = Layer(inputs, style, bias=1), nn.Parameter(torch.zeros(()))
        self.size, self.up = size, Filter(outputs, 4) if up else None

    def forward(self, x, w):
        count, kernels = len(x), self.weight * self.scale * self.affine(w)[:, None, :, None, None]
        if self.size == 3:
            kernels = kernels * (kernels.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
        x = x.reshape(1, -1, *x.shape[2:])
        if self.up:
            x = F.conv_transpose2d(x, kernels.transpose(1, 2).flatten(0, 1), stride=2, groups=count)
            x = self.up(x.reshape(count, -1, *x.shape[2:]), 1)
        else:
            x = F.conv2d(x, kernels.flatten(0, 1), padding=self.size // 2, groups=count).reshape(
                count, -1, *x.shape[2:]
            )
        x = x + self.bias[:, None, None]
        return activate(x + self.noise * torch.randn_like(x[:, :1])) if self.size == 3 else x


class Generator(nn.Module):
    def __init__(self, config, sides):
        super().__init__()
        inputs = [config.latent, *[config.style] * (config.mapping_layers - 1)]
        self.mapping = nn.ModuleList(Layer(config.style, width, rate=0.01) for width in inputs)
        self.const, self.filter = nn.Parameter(torch.randn(1, config.width(4), 4, 4)), Filter(3, 4)
        widths, make = list(map(config.width, sides)), partial(Modulated, style=config.style)
        self.ups = nn.ModuleList(make(b, a, 3, up=True) for a, b in zip(widths, widths[1:], strict=False))  # noqa: RUF007
        self.convs = nn.ModuleList(make(width, width, 3) for width in widths)
        self.outputs = nn.ModuleList(make(3, width, 1) for width in widths)
        self.register_buffer("w_avg", torch.zeros(config.style))

    def mapped(self, z):
        z = z * (z.square().mean(1, keepdim=True) + 1e-8).rsqrt()
        for layer in self.mapping:
            z = activate(layer(z))
        return z

    def forward(self, ws):
        x = self.convs[0](self.const.repeat(len(ws), 1, 1, 1), ws[:, 0])
        image = self.outputs[0](x, ws[:, 1])
        for i, up in enumerate(self.ups, 1):
            x = self.convs[i](up(x, ws[:, 2 * i - 1]), ws[:, 2 * i])
            image = F.conv_transpose2d(image, self.filter.kernel, None, 2, 1, groups=3)
            image = image + self.outputs[i](x, ws[:, 2 * i + 1])
        return image


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = Layer(inputs, inputs, 3, 3), Layer(outputs, inputs, 3, 3)
        self.skip, self.filter = Layer(outputs, inputs, 1, 1, bias=None), Filter(inputs)

    def forward(self, x):
        main = activate(self.second(self.filter(activate(self.first(x, padding=1)), 2), stride=2))
        return (main + self.skip(self.filter(x, 1, 2))) * math.sqrt(0.5)


class Discriminator(nn.Module):
    def __init__(self, config, sides):
        super().__init__()
        self.group, width = config.group, config.width(4)
        self.input = Layer(config.width(sides[-1]), 3, 1, 1)
        self.blocks = nn.Sequential(*(Block(config.width(side), config.width(side // 2)) for side in sides[:0:-1]))
        self.conv, self.dense = Layer(width, width + 1, 3, 3), Layer(config.width(2), 16 * width)
        self.score = Layer(1, config.width(2))

    def forward(self, x):
        x = self.blocks(activate(self.input(x)))
        deviation = (x.unflatten(0, (self.group, -1)).var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        x = activate(self.conv(torch.cat([x, deviation.repeat(self.group, 1, 4, 4)], 1), padding=1))
        return self.score(activate(self.dense(x.flatten(1))))


class Plain(lightning.LightningModule):
    def __init__(self, recipe, layout):
        super().__init__()
        self.recipe, self.layout, self.automatic_optimization = recipe, layout, False
        sides = [2**power for power in range(2, recipe.data.side.bit_length())]
        self.G, self.D = Generator(recipe.network, sides), Discriminator(recipe.network, sides).to(memory_format=layout)
        self.ema, self.warp, self.styles = copy.deepcopy(self.G), Warp(recipe.data.side), 2 * len(sides)
        for name in ("strength", "path_mean", "signs"):
            self.register_buffer(name, torch.zeros(()))

    def ws(self, count):
        w = self.G.mapped(torch.randn(count, self.recipe.network.latent, device=self.device))
        self.G.w_avg.lerp_(w.detach().float().mean(0), 0.005)
        ws = w[:, None].repeat(1, self.styles, 1)
        if torch.rand(()) < self.recipe.mixing:
            other = self.G.mapped(torch.randn(count, self.recipe.network.latent, device=self.device))
            ws[:, int(torch.randint(1, self.styles, ())) :] = other[:, None]
        return ws

    def judge(self, x):
        if self.recipe.ada.target:
            draws = augment.draw(torch.randint(2**62, x.shape[:1], device=self.device), self.strength, x.shape[2])
            x = augment.recoloured(augment.moved(self.warp, x.float(), draws), draws)
        return self.D(x.contiguous(memory_format=self.layout))

    def descend(self, optimizer, model, loss):
        optimizer.zero_grad()
        self.manual_backward(loss, inputs=list(model.parameters()))
        optimizer.step()

    def training_step(self, batch, index):
        (d, g), recipe, real = self.optimizers(), self.recipe, batch[0] / 127.5 - 1
        real = torch.where(torch.rand_like(real[:, :1, :1, :1]) < 0.5, real, real.flip(3))
        with torch.no_grad():
            fake = self.G(self.ws(len(real)))
        of_real = self.judge(real)
        self.descend(d, self.D, d_loss := F.softplus(-of_real).mean() + F.softplus(self.judge(fake)).mean())
        if index % recipe.r1.every == 0:
            (gradient,) = torch.autograd.grad(self.judge(real.requires_grad_()).sum(), real, create_graph=True)
            self.descend(d, self.D, gradient.square().sum((1, 2, 3)).mean() * recipe.r1.weight / 2 * recipe.r1.every)
        self.descend(g, self.G, g_loss := F.softplus(-self.judge(self.G(self.ws(len(real))))).mean())
        if (path := recipe.path_length).weight and index % path.every == 0:
            image = self.G(ws := self.ws(len(real) // 2))
            probed = (image * torch.randn_like(image)).sum() / image.shape[2]
            lengths = torch.autograd.grad(probed, ws, create_graph=True)[0].square().sum(2).mean(1).sqrt()
            self.path_mean.lerp_(lengths.detach().float().mean(), 0.01)
            self.descend(g, self.G, (lengths - self.path_mean).square().mean() * path.weight * path.every)
        with torch.no_grad():
            rate = 1 - 0.5 ** (len(real) / recipe.ema.half_life)
            torch._foreach_lerp_(list(self.ema.parameters()), list(self.G.parameters()), rate)
            self.signs += of_real.sign().mean() - (recipe.ada.target or 0)
            if index % 4 == 3:
                self.strength.add_(self.signs.sign() * 4 * len(real) / recipe.ada.images).clamp_(0, 1)
                self.signs.zero_()
        self.log_dict({"d": d_loss, "g": g_loss})
        return d_loss.detach()

    def configure_optimizers(self):
        def adam(model, penalty):
            share = penalty.every / (penalty.every + 1) if penalty.weight else 1
            return torch.optim.Adam(model.parameters(), self.recipe.lr * share, (0.0, 0.99**share), fused=True)

        return adam(self.D, self.recipe.r1), adam(self.G, self.recipe.path_length)


def with_lightning(layout, config, watch, folder):
    recipe = config.recipe()[0].model_copy(update={"compile": False})  # torch.compile refuses `create_graph`
    torch.backends.cudnn.benchmark = True
    loader = beside.loader(recipe.images.dataset, recipe.batch_size, recipe)
    module = Plain(recipe, layout)
    with torch.device("meta"):
        ours = [sum(p.numel() for p in recipe.state()[name].parameters()) for name in ("generator", "discriminator")]
    outputs_noise = len(module.G.outputs)  # which they have but do not use
    theirs = [sum(p.numel() for p in model.parameters()) for model in (module.G, module.D)]
    assert theirs == [ours[0] + outputs_noise, ours[1]], "the baseline is StyleGAN2 in colour, without classes"
    assert recipe.r1.weight and recipe.r1.every > 1 and recipe.discriminator_steps == 1, "the baseline has lazy R1"
    beside.fit_with_lightning(module, loader, recipe, watch, folder)
