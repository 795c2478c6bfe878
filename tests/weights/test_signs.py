"""The measures by which weights are told apart, on values whose answers can be worked out by hand."""

import numpy as np
import pytest

from streamconv import InputError
from streamconv.basics.dtypes import DType
from streamconv.families.llama import Llama
from streamconv.families.matching import EASYLM, Weights
from streamconv.families.rules import ATTENTION_OUT, DOWN, FINAL_NORM, QUERY, UP, VALUE, Sizes
from streamconv.formats.views import Extent, View, Weight
from streamconv.weights import diffs, embedding_signs, rotary_pattern
from streamconv.weights.lora import LowRank
from streamconv.weights.rotary_pattern import RotaryPattern
from tests.support.parsers import MemoryFile


def weight(values, transposed=False):
    values = np.array(values, "f4", ndmin=2)
    extents, (rows, columns) = (Extent(0, values.nbytes),), values.shape
    return Weight(
        "name", View(MemoryFile(values.tobytes()), DType.F32, extents, rows, columns, columns), transposed
    )


def model(stored, width=64):
    return Weights(Llama, EASYLM, Sizes(50, width, 8, 1, width, width), stored=stored)


def test_a_diffs_final_norm_is_within_a_quarter_of_zero():
    norms = [model({(FINAL_NORM, None): weight([mean - 1, mean + 1])}) for mean in (0.24, 0.25, -0.25)]
    assert list(map(diffs._has_norm_near_zero, norms)) == [True, False, False]


def test_significant_bits_and_last_places():
    assert diffs._significant_bits(np.array([0.5, -8, 5, 255, 1 + 2.0**-52])).tolist() == [1, 1, 3, 8, 53]
    assert diffs._last_place(np.array([1, 1.5, -4]), 8).tolist() == [1 / 128, 1 / 128, 1 / 32]


def test_the_distance_of_a_sum_from_a_16_bit_value():
    changes = np.full(4, 255 * 2.0**-14)
    sums = np.array([1, 1 + 1 / 512, 1 + 1 / 256, 0])
    assert diffs._distances_of_sums(changes, sums - changes, 8).tolist() == [0, 0.25, 0.5]


@pytest.mark.parametrize(
    ("step", "fitting", "missing", "by", "verdict"),
    [
        (2.0**-7, 100, 0, 0, True),
        (2.0**-7, 99, 0, 0, None),
        (2.0**-7, 51, 49, 0.25, False),
        (2.0**-7, 51, 49, 0.125, None),
        (2.0**-10, 100, 0, 0, True),
        (2.0**-10, 51, 49, 0.5, False),
    ],
)
def test_what_the_sums_show_of_a_base(step, fitting, missing, by, verdict):
    sums = 1 + step * np.array([1] * fitting + [1 + by] * missing)
    changes = np.full(sums.size, 255 * 2.0**-20)
    assert diffs._is_the_base(changes, sums - changes) is verdict


@pytest.mark.parametrize(
    ("full", "one_spare", "two_spare", "is_coarse"),
    [(880, 460, 660, True), (900, 440, 660, False), (880, 500, 620, False), (879, 460, 660, False)],
)
def test_values_are_coarse_if_many_spare_two_bits(full, one_spare, two_spare, is_coarse):
    digits = np.repeat([255, 127, 63], [full, one_spare, two_spare])
    assert diffs._are_coarse(digits * 2.0 ** -(np.arange(digits.size) % 100)) is is_coarse
    assert not diffs._are_coarse(digits * 1.0)


def test_the_pairs_of_a_word_in_two_cases():
    pieces = {"▁the": 9, "▁The": 1, "Ġof": 2, "ĠOf": 3, "▁a": 4, "▁A": 5, "xin": 6, "xIn": 7, "▁only": 8}
    pieces |= {"▁a1": 10, "▁A1": 11, "▁THE": 12}
    assert embedding_signs._case_pairs(pieces).tolist() == [[2, 3], [9, 1]]


def test_rows_are_compared_once_each_column_has_the_same_mean_and_spread():
    rows = np.array([[6, 100], [4, 100], [6, -100], [4, -100], [9, 9]])
    for stored in (weight(rows), weight(rows.T, transposed=True)):
        found = embedding_signs._directions(stored, 4) * 2**0.5
        assert found.astype("f4").round(2).tolist() == [[1, 1], [-1, 1], [1, -1], [-1, -1]]


@pytest.mark.parametrize(("unrelated", "wanted"), [(18, True), (19, False)])
def test_pairs_are_related_from_three_standard_errors_on(unrelated, wanted):
    """With 48 pairs that is a share of 0.375, and each unrelated pair adds 47 / 48**2."""
    rows = np.vstack([np.eye(48), np.eye(48)])
    rows[:unrelated] *= -1
    assert embedding_signs._are_related(rows, np.arange(96).reshape(2, 48).T) is wanted


@pytest.mark.parametrize(
    ("similarity", "partnered", "wanted"), [(0.9, 60, True), (0.9, 58, False), (0.995, 60, False)]
)
def test_three_in_ten_rows_need_a_partner_that_is_no_copy(similarity, partnered, wanted):
    rows = np.eye(200, dtype="f4")
    rows[1:partnered:2] = similarity * rows[0:partnered:2] + (1 - similarity**2) ** 0.5 * rows[1:partnered:2]
    assert embedding_signs._have_close_partners(rows, np.arange(200)) is wanted


def test_the_periods_that_a_pattern_contradicts():
    pattern = RotaryPattern(8, {2: 0.24, 4: 0.25, 8: 0.5, 16: 0.5})
    assert [period for period in (2, 4, 8, 16, 32) if pattern.contradict(period)] == [2, 16]


@pytest.mark.parametrize(("transposed", "width"), [(False, 1024), (True, 512)])
def test_a_pure_pattern_explains_all_of_the_variance(transposed, width):
    scales = np.tile([1, 2, 8, 4], 128)[:, None] * np.ones((512, 2))
    query = weight(scales.T if transposed else scales, transposed)
    found = rotary_pattern.read_rotary_pattern(model({(QUERY, 0): query}, width))
    assert (found.period, list(found.shares)) == (4, [2, 4, 8, 16, 32, 64])
    assert [round(found.shares[period], 2) for period in (2, 4, 64)] == [0, 1, 1]


def test_a_pattern_is_certain_from_six_and_a_half_standard_errors_on():
    """Of n equal stretches, the agreement is the root of n(n - 1) / 2 standard errors."""
    assert [rotary_pattern._is_certain(np.ones((count, 2))) for count in (9, 10)] == [False, True]


def test_the_head_counts_that_fit_a_period():
    told = rotary_pattern.describe_pattern(model({}), RotaryPattern(8, {}))
    assert told.endswith(
        "--set num_attention_heads=8 --rope-layout interleaved (heads of 8) or "
        "--set num_attention_heads=4 --rope-layout half (heads of 16)"
    )


@pytest.mark.parametrize(("rank", "bits"), [(2, 26), (3, 25), (8, 25), (9, 24)])
def test_factors_keep_as_many_bits_as_an_exact_product_allows(rank, bits):
    row = np.zeros(rank)
    row[:2] = -0.5, 2.5 * 2.0**-bits
    up, down = LowRank(weight([row, 4 * row]), weight([row, 4 * row], transposed=True), 1).factors()
    assert up[:, :2].tolist() == down[:2].T.tolist() == [[-0.5, 2 * 2.0**-bits], [-2, 8 * 2.0**-bits]]


def test_half_of_a_period_is_not_reported_where_the_whole_may_be_out_of_reach():
    query = weight(np.tile([1, 2, 8, 4], 6)[:, None])
    assert (
        rotary_pattern.read_rotary_pattern(model({(QUERY, 0): query}, 24)) is None
    )  # Too few to be certain.
    query = weight(np.tile([1, 2, 8, 4], 10)[:, None])
    assert rotary_pattern.read_rotary_pattern(model({(QUERY, 0): query}, 40)).period == 4
    assert rotary_pattern.read_rotary_pattern(model({(QUERY, 0): query}, 80)) is None


BASE, UNRELATED = np.random.default_rng(0).normal(0, 0.01, (2, 64, 64))


def of_matrices(values, norm):
    stored = {(role, 0): weight(values) for role in (VALUE, ATTENTION_OUT, UP, DOWN)}
    return model(stored | ({} if norm is None else {(FINAL_NORM, None): weight([norm])}))


@pytest.mark.parametrize(
    ("of_base", "of_other", "norm", "is_diff"),
    [
        (0.55, 0, 0, False),
        (0.45, 0, 0, True),
        (0.55, 0.835, 0, False),
        (0.45, 0.893, 0, True),
        (0.1, 1, 1, False),
        (0.1, 0.55, None, False),
        (0.1, 0.45, None, True),
    ],
)
def test_a_model_is_about_as_large_as_its_base_and_like_it(of_base, of_other, norm, is_diff):
    own = of_matrices(of_base * BASE + of_other * UNRELATED, norm)
    assert diffs.is_diff_over("own", own, "base", of_matrices(BASE, 1), is_checked=True) is is_diff


def test_an_unrelated_model_is_added_only_on_request():
    both = "own", of_matrices(0.06 * BASE + UNRELATED, 1), "base", of_matrices(BASE, 1)
    assert diffs.is_diff_over(*both, is_checked=False)
    with pytest.raises(InputError, match="not trained from base"):
        diffs.is_diff_over(*both, is_checked=True)


@pytest.mark.parametrize(("sparing", "count", "wanted"), [(81, 100, True), (80, 100, False), (99, 99, False)])
def test_small_changes_between_16_bit_models_spare_their_last_bit(sparing, count, wanted):
    changes = np.repeat([127, 255], [sparing, count - sparing]) * 2.0**-13
    # These are too large, too small beside their weight, and too small for fp16.
    ignored, weights = np.array([255 * 2.0**-11, 255 * 2.0**-18, 255 * 2.0**-22]), [1, 1, 0.01]
    bases = np.concatenate([np.ones(count), weights])
    assert diffs._is_of_16_bit_models(np.concatenate([changes, ignored]), bases) is wanted


def test_a_diff_needs_every_weight_of_its_own_in_the_base():
    diffs.require_every_weight("diff", of_matrices(BASE, None), "base", of_matrices(BASE, 1))
    with pytest.raises(InputError, match="their shapes differ"):
        diffs.require_every_weight("diff", of_matrices(BASE, 0), "base", of_matrices(BASE, None))


def test_a_sum_is_left_out_if_rounding_would_explain_more_than_one_in_four():
    for change, kept in [(255 * 2.0**-10, 1), (255 * 2.0**-9, 0)]:
        assert diffs._distances_of_sums(np.array([change]), np.array([1 - change]), 8).size == kept
