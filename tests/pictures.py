"""Made-up images, and small networks on disk, for the generative recipes."""

import io
from pathlib import Path

import jobs
import numpy as np
import PIL.Image
import torch

FEATURES = "eval.features=resnet18.a1_in1k eval.side=32 eval.count=8"
IMM = "imm/small data.path=discs data.side=8 device=cpu compile=false steps=8 batch_size=8 save_every=3 log_every=2"
IMM += " lr_warmup=0 network.width=8 network.multipliers=2 eval.features=null"
UNET = f"{IMM} network.multipliers=1,2 network.attention=2 data.augment=0.3 network.dropout=0.2"
DIT = "imm/imagenet256 data.path=discs data.side=8 data.vae=vae data.classes=2 device=cpu precision=fp32 steps=8"
DIT += " batch_size=8 save_every=3 log_every=2 network.size=null network.width=8 network.depth=1 network.heads=2"
DIT += " eval.features=null sample.steps=2"
STYLEGAN = (
    "stylegan/small compile=false data.path=discs data.side=8 device=cpu steps=8 batch_size=8 save_every=3 log_every=2"
)
STYLEGAN += " network.widest=6 network.latent=6 network.style=8 network.label_layers=2 eval.features=null"
EVERYTHING = "data.classes=auto mixing=0.9 r1.every=4 path_length.weight=2 path_length.every=3"
EVERYTHING += " ada.target=0.1 ada.strength=0.5 ada.images=200"
GROWING = "network.version=1 data.side=16 growing.start=8 growing.stable=64 growing.fade=96 growing.batch_factors=2,1"
GROWING += " r1.every=1 path_length.weight=0 mixing=0.9 optimizer.early_epsilon=true steps=18"
ENCODER = "stylegan/encoder data.path=discs device=cpu steps=6 batch_size=4 save_every=2 log_every=2 loss.perceptual=0"
ENCODER += " encoder.width=2 encoder.widest=4 encoder.pyramid=4 encoder.head=2"


def disc(number, side=16):
    """A red or a blue disc on dark grey, somewhere."""
    x, y = np.random.default_rng(number).uniform(0.3, 0.7, 2) * side
    rows, columns = np.mgrid[:side, :side]
    inside = np.hypot(columns - x, rows - y)[..., None] < side / 4
    return np.where(inside, [(40, 60, 230), (230, 60, 40)][number % 2], 30).astype(np.uint8)


def encoded(array, kind="PNG", **options):
    PIL.Image.fromarray(array).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write(count=24, folder="discs"):
    for number in range(count):
        path = Path(folder, ("blue", "red")[number % 2], f"{number:03d}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(disc(number)))


def read(folder, pattern="seed*.png"):
    return {path.name: np.array(PIL.Image.open(path), int) for path in sorted(Path(folder).glob(pattern))}


def save_vae(folder="vae"):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(**blocks, block_out_channels=[4, 4], norm_num_groups=2).save_pretrained(folder)


def random_weights(line):
    """New networks end in layers of zeros, which would hide all before them. Returns the option that loads these."""
    jobs.cli(f"train {line} steps=1 eval.features=null --out first")
    first = jobs.final_state("first")["weights"]["model"]
    torch.save({key: value + 0.1 * torch.randn_like(value) for key, value in first.items()}, "random.pt")
    return "--weights random.pt"


def weights(packed):
    """A reference case's tensors. Fixed filters and counters have no values there, and get zeros."""
    return {
        key: torch.tensor(entry["ints"]).view(entry["shape"]).double() / packed["denominator"]
        if "ints" in entry
        else torch.zeros(entry["shape"])
        for key, entry in packed["tensors"].items()
    }
