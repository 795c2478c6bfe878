"""The converter's casts, verify's own, and PyTorch's files, each against torch."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import streamconv
from streamconv.basics.dtypes import DType
from streamconv.engine.casts import cast, largest_magnitude
from streamconv.engine.reference import cast_bits
from tests.support import DATA
from tests.support.folders import assert_holds, model_folder, refusal
from tests.support.parsers import BUDGET

TORCH = {DType.BF16: torch.bfloat16, DType.F16: torch.float16, DType.F32: torch.float32}
BF16, F16, F32 = TORCH


def engine(bits, source, target):
    out = np.empty(bits.shape, target.bits)
    cast(bits, source, target, largest_magnitude(bits, source), out)
    return out


def reference(bits, source, target):
    return cast_bits(bits, source, target)


def patterns(dtype):
    every = np.arange(2**16, dtype="<u2")
    if dtype is not F32:
        return every
    # At and around every value and every tie of both narrow types.
    halves = every.view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        half_ties = halves[:-1] / 2 + halves[1:] / 2
    centres = [every.astype("<u4") << 16, (every.astype("<u4") << 16) + 0x8000, halves.view("<u4")]
    centres += [half_ties.view("<u4"), np.array([65520, -65520], "<f4").view("<u4")]
    return np.concatenate([bits + np.uint32(step) for bits in centres for step in (0, 1, 2**32 - 1)])


def as_torch(bits, dtype):
    return torch.frombuffer(bytearray(bits.tobytes()), dtype=TORCH[dtype])


def assert_matches_torch(result, bits, source, target):
    found, wanted = as_torch(result, target), as_torch(bits, source).to(TORCH[target])
    assert torch.equal(found.isnan(), wanted.isnan())
    numbers = ~wanted.isnan()
    assert torch.equal(found[numbers].view(torch.uint8), wanted[numbers].view(torch.uint8))


@pytest.mark.parametrize("implementation", [engine, reference])
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(TORCH, 2)))
def test_every_pattern(implementation, source, target):
    bits = patterns(source)
    assert_matches_torch(implementation(bits, source, target), bits, source, target)


def test_the_fast_path_from_bf16_on_every_pattern_it_takes():
    bits = patterns(BF16)
    bits = bits[bits & 0x7FFF <= 0x477F]
    assert_matches_torch(engine(bits, BF16, F16), bits, BF16, F16)


@pytest.mark.parametrize("implementation", [engine, reference])
def test_float64_is_rounded_once(implementation):
    tie = 1 + 2.0**-8
    values = np.array(
        [tie, tie + 2.0**-40, tie + 2.0**-7 - 2.0**-40, -tie - 2.0**-40, 1e300, 1e-300, 2.0**-133]
    )
    result = implementation(values.view("<u8"), DType.F64, BF16)
    assert result.tolist() == [0x3F80, 0x3F81, 0x3F81, 0xBF81, 0x7F80, 0, 1]


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_file(cli, tmp_path, out, zipped):
    torch.save({"w": torch.ones(3)}, tmp_path / "consolidated.00.pth", _use_new_zipfile_serialization=zipped)
    cli("convert", tmp_path / "consolidated.00.pth", out).refused("PyTorch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_state_dict_that_torch_saved(tmp_path, out, dtype, protocol):
    model = transformers.AutoModelForCausalLM.from_pretrained(DATA / "reverse_tied/hf", dtype=dtype)
    model.config.save_pretrained(tmp_path / "hf")
    torch.save(model.state_dict(), tmp_path / "hf/pytorch_model.bin", pickle_protocol=protocol)
    streamconv.to_easylm(tmp_path / "hf", out, dtype="bf16")
    assert out.read_bytes() == (DATA / "reverse_tied/model.easylm").read_bytes()


@pytest.mark.parametrize("has_crcs", [True, False])
def test_zeroed_bytes_are_damage_unless_torch_wrote_no_crcs(cli, tmp_path, out, has_crcs):
    model = transformers.AutoModelForCausalLM.from_pretrained(DATA / "reverse_tied/hf", dtype=torch.float32)
    model.config.save_pretrained(tmp_path / "hf")
    path = tmp_path / "hf/pytorch_model.bin"
    torch.serialization.set_crc32_options(has_crcs)
    try:
        torch.save(model.state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    row = model.state_dict()["model.layers.1.mlp.up_proj.weight"][3].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    outcome = cli("convert", tmp_path / "hf", out)
    assert (outcome.code, f"{path} is damaged" in outcome.err) == (int(has_crcs), has_crcs)


def with_attribute(tensor):
    tensor.tensor_model_parallel = True
    return tensor


def test_views_and_attributes_that_torch_saved(tmp_path):
    fused = torch.randn(300, 900)
    tensors = {
        "columns": fused[:, 300:600],
        "turned columns": fused.T[300:600],
        "every other": fused[::2, 1::3],
        "one column": fused[:, 5],
        "diagonal": fused.diagonal(),
        "repeated row": fused[7].expand(4, -1),
        "repeated column": fused[:, 7:8].expand(-1, 4),
        "windows": fused[0].unfold(0, 10, 3),
        "parameter": with_attribute(torch.nn.Parameter(fused[:, :5].half())),
        "tensor": with_attribute(fused[3:9]),
    }
    torch.save(tensors | {"float8": fused.to(torch.float8_e4m3fn)}, tmp_path / "pytorch_model.bin")
    arrays = model_folder(str(tmp_path), BUDGET).arrays
    assert arrays.pop("float8").dtype == "torch.float8_e4m3fn"
    assert_holds(arrays, {name: tensor.detach().numpy() for name, tensor in tensors.items()})


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ({"w": torch.ones(2)}, {"_use_new_zipfile_serialization": False}, "before version 1.6"),
        ({"epoch": 3, "state_dict": {"w": torch.ones(2)}}, {}, "epoch is not a plain tensor"),
        ([torch.ones(2)], {}, "no dict of tensors"),
        (torch.nn.Linear(2, 2), {}, "save its state_dict()"),
        ({"w": torch.ones(2, device="meta")}, {}, "w is not a plain tensor"),
        ({"w": torch.ones(2).to_sparse()}, {}, "not a plain tensor"),
        ({"w": torch.ones(2, dtype=torch.cfloat).conj().imag}, {}, "not a plain tensor"),
    ],
)
def test_what_else_torch_saves_is_named(tmp_path, content, options, cause):
    torch.save(content, tmp_path / "pytorch_model.bin", **options)
    assert cause in refusal(model_folder, tmp_path)


def test_a_tensor_that_is_spread_over_devices(tmp_path):
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        share = DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
        torch.save({"w": share}, tmp_path / "pytorch_model.bin")
    finally:
        torch.distributed.destroy_process_group()
    assert "a save that was not gathered" in refusal(model_folder, tmp_path)
