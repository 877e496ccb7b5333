"""Trains a model, and prints a digest of its weights for each line of input. Usage: train.py STEPS"""

import hashlib
import os
import sys

import torch


def train(steps: int) -> str:
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), layer, torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 32, 8)).square().mean().backward()
        optimizer.step()
    return hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())).hexdigest()


train(1)
print("READY", os.getpid(), flush=True)
for _ in sys.stdin:
    print(train(int(sys.argv[1])), flush=True)
