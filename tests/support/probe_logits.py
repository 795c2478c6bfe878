"""Run in another environment: how far each converted fixture is from its Flax logits."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

data, converted = map(Path, sys.argv[1:])
errors = {"version": transformers.__version__}
for folder in converted.iterdir():
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
    flax = np.load(data / folder.name / "logits.npz")
    logits = model(torch.tensor(flax["ids"])).logits.detach().numpy()
    errors[folder.name] = float(np.abs(logits - flax["logits"]).max())
print(json.dumps(errors))
