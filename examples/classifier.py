"""A classifier of scikit-learn's 8×8 digits, with validation, early stopping and resuming."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import onward

torch.manual_seed(0)
x, y = map(torch.tensor, load_digits(return_X_y=True))
train, held_out = torch.utils.data.random_split(torch.utils.data.TensorDataset(x.float() / 16, y), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)


def loss(model, batch):
    logits, labels = model(batch[0]), batch[1]
    errors = F.cross_entropy(logits, labels, reduction="none")
    return {"loss": onward.Mean(errors), "accuracy": onward.Mean(logits.argmax(1) == labels)}


result = onward.fit(model, loss, train, optimizer, epochs=30, batch_size=64, validation=held_out, patience=5)
print(f"Accuracy: {result.metrics['val/accuracy']:.1%}")
