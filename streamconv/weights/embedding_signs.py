"""What a trained embedding shows of the tokenizer that it was trained with.

Training gives " word" and " Word" similar rows. Another model's tokenizer has those pieces at other ids,
where the rows are unrelated. But they are unrelated in an untrained embedding too, so that alone proves
nothing. A tokenizer is refused only if the very same rows do have close partners elsewhere in the
embedding, as rows only have once training has told single words apart.
"""

from __future__ import annotations

import numpy as np

from streamconv.basics.arrays import Array
from streamconv.basics.dtypes import to_float
from streamconv.basics.errors import InputError
from streamconv.basics.sizes import MIB
from streamconv.formats.views import Weight
from streamconv.tokenizer import Tokenizer

_WORD_STARTS = ("\u2581", "\u0120")  # A space, as sentencepiece and byte-level vocabularies write it.
_MOST_COLUMNS = 512  # With 4,096 rows in 16 bits, that is 4 MiB.
_MOST_SPREADS = 3.0  # Larger values are clipped, since two rows that share one outlier would seem alike.
_FIRST_LOOK, _LEAST_PAIRS, _MOST_PAIRS = 24, 64, 256
_LEAST_CERTAINTY = 3.0  # In standard errors.
# A row has a close partner if its nearest row is twice as similar to it as the last of the nearest 1% is.
# In SmolLM2 and GPT-2 that holds for most rows. In random or low-rank matrices it holds for under 5%.
_NEAR_SHARE, _CLOSE_FACTOR, _LEAST_SHARE_WITH_PARTNER = 0.01, 2.0, 0.3
_IDENTICAL = 0.99  # Rows this similar were copied, not learned.
_BATCH = 64  # Rows that are held in 32 bits at a time.


def refuse_foreign_tokenizer(embedding: Weight, tokenizer: Tokenizer) -> None:
    pairs = _case_pairs(tokenizer.vocabulary.first_pieces)
    if len(pairs) < _LEAST_PAIRS or pairs.max() >= embedding.shape[0]:
        return
    # The right tokenizer usually shows in its first few pairs, for which far fewer rows have to be read.
    with np.errstate(all="ignore"):
        first = pairs[:_FIRST_LOOK]
        if _are_related(_directions(embedding, first.max() + 1), first):
            return
        rows = _directions(embedding, pairs.max() + 1)
        if _are_related(rows, pairs) or not all(_have_close_partners(rows, ids) for ids in pairs.T):
            return
    raise InputError(
        f"the tokenizer {tokenizer.name} seems to belong to another model. In a trained embedding, tokens "
        f"such as ' the' and ' The' have similar rows, but here the rows of {len(pairs)} such pairs are "
        "unrelated. Give the tokenizer that the model was trained with. If this is that tokenizer, pass "
        "--no-weight-check"
    )


def _case_pairs(ids: dict[str, int]) -> Array:
    """A row of two ids for each " word" and " Word", the pairs with the lowest ids first."""
    pairs = []
    for piece, id in ids.items():
        start, word = piece[:1], piece[1:]
        if start in _WORD_STARTS and len(word) > 1 and word.isalpha() and word.islower():
            other = ids.get(start + word.capitalize(), id)
            if other != id:
                pairs.append((id, other))
    return np.array(sorted(pairs, key=max)[:_MOST_PAIRS])


def _first_rows(embedding: Weight, count: int) -> Array:
    """Their first columns, whichever way round the embedding is stored."""
    view, width = embedding.view, min(embedding.shape[1], _MOST_COLUMNS)
    rows = np.empty((count, width), np.float16)
    if embedding.transposed:
        target, wanted = rows.T, view.part(range(width), range(count))
    else:  # Whole stored rows are one request, where their first columns would be a request each.
        target, wanted = rows, view.part(range(count))
    step = max(MIB // wanted.row_bytes, 1)
    for start in range(0, wanted.rows, step):
        bits = wanted.part(range(start, min(start + step, wanted.rows))).read()
        target[start : start + step] = to_float(bits[:, : target.shape[1]], view.dtype)
    return rows


def _batches(rows: Array) -> list[Array]:
    return [rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)]


def _directions(embedding: Weight, count: int) -> Array:
    """The first rows as unit vectors, once every column has been given the same mean and spread."""
    rows, tiny = _first_rows(embedding, count), np.finfo(np.float32).tiny
    mean = rows.mean(axis=0, dtype=np.float32)
    spread = sum(np.abs(batch - mean).sum(axis=0) for batch in _batches(rows)) / len(rows)
    for batch in _batches(rows):
        scaled = np.clip((batch - mean) / (spread + tiny), -_MOST_SPREADS, _MOST_SPREADS)
        batch[:] = scaled / (np.linalg.norm(scaled, axis=1, keepdims=True) + tiny)
    return rows


def _similarities(rows: Array, others: Array) -> Array:
    """With einsum, because after a matrix product numpy's BLAS would keep its buffers."""
    rows = rows.astype(np.float32)
    return np.hstack([np.einsum("ik,jk->ij", rows, batch.astype(np.float32)) for batch in _batches(others)])


def _are_related(rows: Array, pairs: Array) -> bool:
    """Whether each " word" is nearer to its own " Word" than to the others, more often than by chance."""
    similarities = _similarities(rows[pairs[:, 0]], rows[pairs[:, 1]])
    share_nearer = (similarities > np.diag(similarities)[:, None]).mean()
    # By chance, each word's share is uniform between 0 and 1.
    standard_error = (12 * len(pairs)) ** -0.5
    return bool(share_nearer < 0.5 - _LEAST_CERTAINTY * standard_error)


def _have_close_partners(rows: Array, ids: Array) -> bool:
    count, near = 0, int(_NEAR_SHARE * len(rows))
    for batch in _batches(ids):
        similarities = _similarities(rows[batch], rows)
        similarities.sort()
        nearest, far = similarities[:, -2], similarities[:, -1 - near]  # The last is the row itself.
        count += int(np.sum((nearest > _CLOSE_FACTOR * far) & (nearest < _IDENTICAL)))
    return count >= _LEAST_SHARE_WITH_PARTNER * len(ids)
