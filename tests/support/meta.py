"""Meta's layout and PyTorch's zip files, written without torch."""

import io
import json
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

STORAGES = {"bfloat16": "BFloat16Storage", "float16": "HalfStorage", "float32": "FloatStorage"}


class Strided(NamedTuple):
    """A view of a flat array. `first` and `strides` count values."""

    storage: np.ndarray
    first: int
    shape: tuple
    strides: tuple

    @classmethod
    def of(cls, array):
        strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
        return cls(array.reshape(-1), 0, array.shape, tuple(strides))


def _stand_ins():
    """pickle names a class or a function by where it finds it, so it must find these in "torch"."""
    modules = {name: types.ModuleType(name) for name in ("torch", "torch._utils")}
    for module, names in (("torch", STORAGES.values()), ("torch._utils", ["_rebuild_tensor_v2"])):
        for name in names:
            setattr(modules[module], name, type(name, (), {"__module__": module}))
    return modules


def torch_save(path, tensors):
    """`tensors` is pairs of a name and an array or a `Strided`. Each is written as it comes."""
    modules = _stand_ins()

    class Storage(NamedTuple):
        dtype: str
        key: str
        count: int

    class Tensor:
        def __init__(self, *arguments):
            self.arguments = (*arguments, False, OrderedDict())

        def __reduce__(self):
            return modules["torch._utils"]._rebuild_tensor_v2, self.arguments

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, Storage):
                kind = getattr(modules["torch"], STORAGES[value.dtype])
                return "storage", kind, value.key, "cpu", value.count
            return None

    state, content, last_values = {}, io.BytesIO(), None
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors:
            values, *view = tensor if isinstance(tensor, Strided) else Strided.of(tensor)
            if values is not last_values:  # Views of one array that follow each other share a storage.
                last_values, storage = values, Storage(values.dtype.name, str(len(state)), values.size)
                archive.writestr(f"archive/data/{storage.key}", np.ascontiguousarray(values).view("u1").data)
            state[name] = Tensor(storage, *view)
        with mock.patch.dict(sys.modules, modules):
            Pickler(content, protocol=2).dump(state)
        archive.writestr("archive/data.pkl", content.getvalue())
        archive.writestr("archive/version", "3\n")
    return path


def random_model(dim=32, layers=2, heads=4, kv=4, ffn=88, vocab=48, dtype=ml_dtypes.bfloat16, seed=0):
    """Whole tensors under Meta's names, and their params.json."""
    rng, kv_width = np.random.default_rng(seed), dim // heads * kv
    in_layer = {
        "attention.wq": (dim, dim),
        "attention.wk": (kv_width, dim),
        "attention.wv": (kv_width, dim),
        "attention.wo": (dim, dim),
        "feed_forward.w1": (ffn, dim),
        "feed_forward.w2": (dim, ffn),
        "feed_forward.w3": (ffn, dim),
        "attention_norm": (dim,),
        "ffn_norm": (dim,),
    }
    shapes = {"tok_embeddings": (vocab, dim), "norm": (dim,), "output": (vocab, dim)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in in_layer.items()}
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype(dtype)
        for name, shape in shapes.items()
    }
    params = {
        "dim": dim,
        "multiple_of": 8,
        "n_heads": heads,
        "n_layers": layers,
        "norm_eps": 1e-5,
        "vocab_size": -1,
    }
    return tensors, params | ({"n_kv_heads": kv} if kv != heads else {})


def cut_axis(name, embedding_axis=1):
    """None for a tensor that every part holds whole."""
    axes = {"tok_embeddings": embedding_axis, "wo": 1, "w2": 1}
    return None if "norm" in name else axes.get(name.split(".")[-2], 0)


def slices(tensors, number, count, embedding_axis=1):
    for name, tensor in tensors.items():
        axis = cut_axis(name, embedding_axis)
        yield name, tensor if axis is None else np.split(tensor, count, axis)[number]
    yield "rope.freqs", np.ones(4, np.float32)


def write_meta(folder, tensors, params, count, embedding_axis=1, save=torch_save):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    for number in range(count):
        save(folder / f"consolidated.{number:02}.pth", slices(tensors, number, count, embedding_axis))
    return folder
