"""Checkpoints written by flax's own serializer, and a naive conversion to hold ours against."""

import pickle

import msgpack
import numpy as np
from flax import serialization, traverse_util
from ml_dtypes import bfloat16
from safetensors import deserialize

DTYPES = {"BF16": bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
HEADS = {"num_attention_heads": 4}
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


def record(name, value):
    return msgpack.packb((tuple(name.split("/")), serialization.to_bytes(value)))


def save(path, params, prefix="", plain=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    params = {prefix + name: value for name, value in params.items()}
    with path.open("wb") as file:
        if plain:
            file.write(serialization.to_bytes(traverse_util.unflatten_dict(params, sep="/")))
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


def assert_same_tensors(found, wanted):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert found[name].tobytes() == value.tobytes(), name
