"""Everything that a planned tensor can say, written and compared, against plain numpy."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
from ml_dtypes import bfloat16

from streamconv.basics.dtypes import DType
from streamconv.basics.memory import Budget
from streamconv.engine.compare import Pair, differences
from streamconv.engine.execute import ShardWriter, write_shards
from streamconv.engine.plan import Shard, Tensor
from streamconv.engine.schedule import make_schedule
from streamconv.formats.layout import Entry, Slot, lay_out
from streamconv.formats.views import Extent, View, Weight
from streamconv.storage.local_file import LocalFile
from streamconv.storage.local_folder import LocalFolder
from streamconv.storage.temporary import MemoryFile
from streamconv.weights.lora import LowRank
from tests.support.lanes import shrink_buffers

NUMPY_TYPES = {DType.BF16: bfloat16, DType.F16: np.float16, DType.F32: np.float32, DType.F64: np.float64}


@dataclass
class Writer(ShardWriter):
    work_folder: str = ""

    def create(self, shard):
        return LocalFolder(self.work_folder).create(shard.name, shard.size)


def laid_out(values, transposed, head):
    """`values` is a vector or a matrix as transformers has it."""
    if head:
        values = values.reshape(-1, 2, head // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    values = np.atleast_2d(values)
    return np.ascontiguousarray(values.T if transposed else values)


def stored_somehow(rng, layers, heads):
    """A weight for each of `layers`, in one random dtype and layout, and maybe side by side."""
    dtype, transposed, head = rng.choice(list(DType)), rng.random() < 0.5, rng.choice(heads)
    matrices = [laid_out(values, transposed, head).astype(NUMPY_TYPES[dtype]) for values in layers]
    (rows, columns), axis = matrices[0].shape, rng.randrange(2)
    file = MemoryFile(np.concatenate(matrices, axis).reshape(-1).view(np.uint8))
    step, size = (len(layers) * columns, columns) if axis else (columns, rows * columns)
    views = [
        View(file, dtype, (Extent(0, file.size),), rows, columns, step, layer * size)
        for layer in range(len(layers))
    ]
    return [Weight("source", view, transposed, head) for view in views]


def random_tensors(rng):
    """One tensor for each of a few layers, and the values that each must have, as transformers has them."""
    draw, count = np.random.default_rng(rng.randrange(999)), rng.randint(1, 3)
    head = rng.choice([2, 6, 16, 64])
    heads, rows = [None, None, head, head, 2 * head], 2 * head * rng.randint(1, 400 // head)
    shape = (rows,) if rng.random() < 0.2 else (rows, rng.choice([1, 8, rng.randint(2, 300)]))

    def eighths(*shape):
        """Every dtype holds these exactly, and float32 holds their sums and products."""
        return draw.integers(-99, 99, (count, *shape)) / 8

    addends = [eighths(*shape) for _ in range(rng.randint(1, 2))]
    terms, products = [stored_somehow(rng, values, heads) for values in addends], [None] * count
    dtype = rng.choice(list(DType))
    rounded_to = terms[0][0].view.dtype
    if len(shape) == 2 and rng.random() < 0.4:
        up, down = eighths(rows, 3), eighths(3, shape[1])
        factors = zip(stored_somehow(rng, up, heads), stored_somehow(rng, down, [None]), strict=True)
        products, rounded_to = [LowRank(*pair, 0.5) for pair in factors], dtype
        addends.append(0.5 * up @ down)
    transposed = len(shape) == 2 and rng.random() < 0.5
    entry = Entry("output", dtype, shape[::-1] if transposed else shape)
    layout = transposed, rng.choice(heads)
    tensors = [
        Tensor(entry, own, *rest, *layout)
        for own, *rest in zip(zip(*terms, strict=True), products, strict=True)
    ]
    return tensors, sum(addends).astype(NUMPY_TYPES[rounded_to]).astype(NUMPY_TYPES[dtype])


@pytest.mark.parametrize("seed", range(80))
def test_any_layouts_of_terms_product_and_output(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    tensors, wanted = random_tensors(rng)
    entry, written = tensors[0].entry, (tensors[0].transposed, tensors[0].interleaved_head)
    layout = lay_out([b"x" * rng.choice([8, 4096]), Slot(entry.name, entry.size)])
    shards = [Shard(f"shard-{number}", layout, (tensor,)) for number, tensor in enumerate(tensors)]
    shrink_buffers(rng, monkeypatch)
    write_shards(make_schedule(shards, Budget(None), 0, 8), Writer(str(tmp_path)), False, lambda _: None)

    pairs = []
    for shard, tensor, values in zip(shards, tensors, wanted, strict=True):
        path = tmp_path / shard.name
        assert path.read_bytes()[-entry.size :] == laid_out(values, *written).tobytes()
        pairs.append(Pair(tensor, shard.stored(tensor, LocalFile(str(path)), 0)))
    assert list(differences(pairs, Budget(None), lambda _: None)) == []

    changed, position = wanted[-1].copy(), tuple(map(rng.randrange, wanted[-1].shape))
    changed[position] = 7777
    content = np.frombuffer(
        b"x" * (layout.size - entry.size) + laid_out(changed, *written).tobytes(), np.uint8
    )
    pairs[-1] = Pair(tensors[-1], shards[-1].stored(tensors[-1], MemoryFile(content), 0))
    (difference,) = differences(pairs, Budget(None), lambda _: None)
    assert difference.pair is pairs[-1]
    error = difference.error()
    assert f"holds {float(changed[position])!r}" in str(error)
    assert f"gives {float(wanted[-1][position])!r}" in str(error)
    named = changed if error.tensor == "source" else laid_out(changed, *written).reshape(entry.shape)
    assert named[error.position] == changed[position]
