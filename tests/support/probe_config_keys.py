"""Run in any environment: the attributes that transformers reads of each folder's config.

It loads the model, runs it and generates with it. Attributes that the config does not have count too,
since a config.json can add any.
"""

import json
import sys

import torch
import transformers

read = set()


def spy(config, name):
    if sys._getframe(1).f_code.co_name not in ("to_dict", "to_diff_dict", "__deepcopy__", "__repr__"):
        read.add(name)
    return unwatched(config, name)


base = transformers.PretrainedConfig
unwatched, base.__getattribute__ = base.__getattribute__, spy
found = {"version": transformers.__version__}
for folder in sys.argv[1:]:
    read.clear()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[3, 1, 4]])
    model(ids, labels=ids)
    model.generate(ids, max_new_tokens=2)
    kind = type(model.config)
    found[folder] = sorted(
        name for name in set(read) if not name.startswith("_") and not callable(getattr(kind, name, None))
    )
print(json.dumps(found))
