"""Checkpoints written the naive way, which the full tests hold against flax, and a naive conversion."""

import functools
import json
import pickle

import msgpack
import numpy as np
from ml_dtypes import bfloat16
from safetensors import deserialize

DTYPES = {"BF16": bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
CHUNK_BYTES = 2**30
EPS_AND_THETA = {"rms_norm_eps": 1e-6, "rope_theta": 10_000}
SETTINGS = {"num_attention_heads": 4, **EPS_AND_THETA}
FLAGS = [f"--set={key}={value}" for key, value in SETTINGS.items()]
LAYER_NAMES = {
    "attention/wq": "self_attn.q_proj",
    "attention/wk": "self_attn.k_proj",
    "attention/wv": "self_attn.v_proj",
    "attention/wo": "self_attn.o_proj",
    "feed_forward/w1": "mlp.gate_proj",
    "feed_forward/w2": "mlp.down_proj",
    "feed_forward/w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}


def random_params(seed=0, vocab=50, hidden=16, ffn=24, layers=2, heads=4, kv=2, head_dim=4, dtype=bfloat16):
    rng = np.random.default_rng(seed)

    def weight(*shape):
        return (rng.standard_normal(shape, np.float32) * 0.05 + (len(shape) == 1)).astype(dtype)

    query, key = heads * head_dim, kv * head_dim
    shapes = [(hidden, query), (hidden, key), (hidden, key), (query, hidden)]
    shapes += [(hidden, ffn), (ffn, hidden), (hidden, ffn), (hidden,), (hidden,)]
    params = {"transformer/wte/embedding": weight(vocab, hidden)}
    for layer in range(layers):
        for name, shape in zip(LAYER_NAMES, shapes, strict=True):
            params[f"transformer/h/{layer}/{name}/kernel"] = weight(*shape)
    return params | {"transformer/ln_f/kernel": weight(hidden), "lm_head/kernel": weight(hidden, vocab)}


def stacked(params, axis):
    layers = sum(name.endswith("wq/kernel") for name in params)
    result = {name: value for name, value in params.items() if "/h/" not in name}
    for name in LAYER_NAMES:
        arrays = [params[f"transformer/h/{layer}/{name}/kernel"] for layer in range(layers)]
        result[f"transformer/h/scan_decoder/{name}/kernel"] = np.stack(arrays, axis)
    return result


def _leaf(value):
    if isinstance(value, dict):
        return {key: _leaf(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.nbytes > CHUNK_BYTES:
        flat, step = value.reshape(-1), max(CHUNK_BYTES // value.itemsize, 1)
        chunks = {str(n): _leaf(flat[at : at + step]) for n, at in enumerate(range(0, flat.size, step))}
        shape = {str(axis): size for axis, size in enumerate(value.shape)}
        return {"__msgpack_chunked_array__": True, "shape": shape, "chunks": chunks}
    if isinstance(value, (np.ndarray, np.generic)):
        body = msgpack.packb((value.shape, value.dtype.name, value.tobytes()))
        return msgpack.ExtType(1 if isinstance(value, np.ndarray) else 3, body)
    return value


def record(name, value):
    return msgpack.packb((tuple(name.split("/")), msgpack.packb(_leaf(value))))


def nested(params):
    tree = {}
    for name, value in params.items():
        *path, last = name.split("/")
        functools.reduce(lambda node, key: node.setdefault(key, {}), path, tree)[last] = value
    return tree


def load(path):
    """The arrays of a streaming checkpoint that has no chunks."""
    with path.open("rb") as file:
        records = [("/".join(key), msgpack.unpackb(value)) for key, value in msgpack.Unpacker(file)]
    bodies = {name.removeprefix("params/"): msgpack.unpackb(leaf.data) for name, leaf in records}
    return {
        name: np.frombuffer(data, dtype).reshape(shape).copy()
        for name, (shape, dtype, data) in bodies.items()
    }


def save(path, params, prefix="", plain=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    params = {prefix + name: value for name, value in params.items()}
    with path.open("wb") as file:
        if plain:
            file.write(msgpack.packb(_leaf(nested(params))))
        else:
            file.writelines(record(name, value) for name, value in params.items())
    return path


def save_metadata(folder, **llama_config):
    (folder / "metadata.pkl").write_bytes(pickle.dumps({"step": 7, "llama_config": llama_config}))


def naive_conversion(params, head_dim, dtype=None):
    def reorder(weight):
        return (
            weight.reshape(-1, head_dim // 2, 2, weight.shape[1]).transpose(0, 2, 1, 3).reshape(weight.shape)
        )

    result = {
        "model.embed_tokens.weight": params["transformer/wte/embedding"],
        "model.norm.weight": params["transformer/ln_f/kernel"],
        "lm_head.weight": params["lm_head/kernel"].T,
    }
    for name, value in params.items():
        if "/h/" in name:
            _, _, layer, rest = name.removesuffix("/kernel").split("/", 3)
            value = reorder(value.T) if rest[-2:] in ("wq", "wk") else value.T
            result[f"model.layers.{layer}.{LAYER_NAMES[rest]}.weight"] = value
    return {name: value.astype(dtype or value.dtype) for name, value in result.items()}


def load_tensors(folder):
    """As the safetensors package reads them."""
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for path in folder.glob("*.safetensors")
        for name, tensor in deserialize(path.read_bytes())
    }


def save_folder(folder, tensors, **config):
    """A Hugging Face folder of one file."""
    names, header, end = {dtype: name for name, dtype in DTYPES.items()}, {}, 0
    for name, value in tensors.items():
        kind = names.get(value.dtype.type) or {"int8": "I8", "bool": "BOOL"}[value.dtype.name]
        header[name] = {"dtype": kind, "shape": value.shape, "data_offsets": [end, end := end + value.nbytes]}
    text = json.dumps(header).encode()
    data = b"".join(value.tobytes() for value in tensors.values())
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    usual = {"model_type": "llama", "transformers_version": "4.41.0", **SETTINGS}
    (folder / "config.json").write_text(json.dumps(usual | config))
    return folder


def assert_same_tensors(found, wanted):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert found[name].tobytes() == value.tobytes(), name


def flip_bit(folder, name, position):
    path = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    content = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    tensor = json.loads(content[8:start])[name]
    itemsize = np.dtype(DTYPES[tensor["dtype"]]).itemsize
    content[
        start + tensor["data_offsets"][0] + itemsize * np.ravel_multi_index(position, tensor["shape"])
    ] ^= 1
    path.write_bytes(content)
