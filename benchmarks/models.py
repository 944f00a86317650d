"""Models and data as users write them, with no thought for any trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset


@dataclass
class Job:
    """`loss(model, batch, reduction)`. Every job has fused AdamW and a gradient norm of at most 1."""

    model: nn.Module
    data: Dataset
    loss: Callable
    batch_size: int
    lr: float = 1e-3
    collate: Callable | None = None
    images: bool = False  # whether peers use channels-last

    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=self.lr, fused=True)


def classify(model, batch, reduction):
    return F.cross_entropy(model(batch[0]), batch[1], reduction=reduction)


def small(gpu, folder, width=256):
    """The job where a trainer's own overhead shows most, on one thread."""
    torch.set_num_threads(1)
    x = torch.randn(50_000, 64)
    data = TensorDataset(x, (x @ torch.randn(64, 10)).argmax(1))
    layers = nn.Linear(64, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)
    return Job(nn.Sequential(*layers), data, classify, 64)


def convnet(gpu, folder):
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    head = nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)
    model = nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), *head)
    labels = torch.randint(10, (10_000,))
    images = torch.randn(10, 3, 32, 32)[labels].mul_(0.03).add_(torch.randn(10_000, 3, 32, 32))
    return Job(model, TensorDataset(images, labels), classify, 256 if gpu else 64, 1e-4, images=True)


def resnet(gpu, folder):
    """timm's ResNet-18 on JPEG files of ImageNet's usual size, with its usual augmentation."""
    import timm
    from torchvision import datasets, transforms

    for number in range(512):
        path = Path(folder, "images", str(number % 8), f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        smooth = F.interpolate(torch.rand(1, 3, 24, 32), (375, 500), mode="bilinear")[0]
        transforms.ToPILImage()(smooth * 0.9 + torch.rand(375, 500) * 0.1).save(path, quality=90)
    steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    data = datasets.ImageFolder(Path(folder, "images"), transforms.Compose(steps))
    return Job(timm.create_model("resnet18", num_classes=8), data, classify, 128 if gpu else 16, 1e-4, images=True)


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([label for _, label in rows])}


def classify_text(model, batch, reduction):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits, batch["labels"], reduction=reduction)


def bert(gpu, folder):
    """BERT-small, or BERT-base on a GPU, on batches padded to their longest text."""
    import transformers

    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 2048}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**({} if gpu else sizes)))
    lengths = torch.randn(20_000).mul(0.3).add(3.6).exp().clamp(4, 256).long().tolist()
    rows = [(torch.randint(1, 30_000, (length,)), length % 2) for length in lengths]
    return Job(model, rows, classify_text, 64 if gpu else 16, 2e-5, collate=pad)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, x):
        q, k, v = self.mix(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, words, context, width, depth):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.zeros(context, width))
        self.body = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width), nn.Linear(width, words))

    def forward(self, tokens):
        return self.body(self.words(tokens) + self.places)


def next_token(model, batch, reduction):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction=reduction)


def gpt(gpu, folder):
    words, context, width, depth = (32_768, 512, 768, 12) if gpu else (4096, 128, 256, 4)
    tokens = torch.rand(4000, context + 1).pow(4).mul(words).long()
    return Job(GPT(words, context, width, depth), TensorDataset(tokens[:, :-1], tokens[:, 1:]), next_token, 16, 3e-4)
