"""What `verify` takes from OUTPUT: the settings that are open, the options, and the save of a run."""

from types import SimpleNamespace

import pytest

from streamconv.commands.verify import _recorded_save
from streamconv.conversion.laying_out import Format
from streamconv.settings.facts import Doubt, Fact, Rank
from streamconv.settings.options import CheckedOptions
from streamconv.sources.runs import list_run
from streamconv.verifying.settings import _is_open, with_recorded_options
from tests.support import fill
from tests.support.parsers import BUDGET

CONTEXT, TIED, WINDOW = "max_position_embeddings", "tie_word_embeddings", "sliding_window"
EITHER = ((1, ""), (2, ""))


@pytest.mark.parametrize(
    ("key", "stated", "rank", "own", "is_open"),
    [
        ("rope_theta", 1, Rank.DEFAULT, 2, True),
        ("rope_theta", 1, Rank.ASSUMED, 2, True),
        ("rope_theta", 1, Rank.PRESET, 2, False),
        ("rope_theta", Doubt(), Rank.RUN, 3, True),
        ("rope_theta", Doubt("", EITHER), Rank.RUN, 2, True),
        ("rope_theta", Doubt("", EITHER), Rank.RUN, 3, False),
        ("rope_theta", Doubt("", EITHER, is_dispute=True), Rank.RUN, 2, False),
        ("lora_alpha", Doubt("", EITHER), Rank.DEFAULT, 3, True),
        (TIED, True, Rank.SOURCE, False, True),
        (TIED, True, Rank.USER, False, False),
        (TIED, False, Rank.DEFAULT, True, False),
        (WINDOW, None, Rank.DEFAULT, 8, True),
        (WINDOW, None, Rank.DEFAULT, 7, False),
        (WINDOW, None, Rank.SOURCE, 8, False),
    ],
)
def test_the_settings_that_output_may_decide(key, stated, rank, own, is_open):
    settings = {CONTEXT: Fact(CONTEXT, 8, Rank.RUN, ""), key: Fact(key, stated, rank, "")}
    assert _is_open(key, own, settings) is is_open


def options(recorded=(), from_options=(), format=Format.FOLDER, **given):
    record = SimpleNamespace(options=dict.fromkeys(recorded, True), from_options=dict(from_options))
    own = dict.fromkeys(["a", "b", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"], 1)
    output = SimpleNamespace(format=format, record=record, settings=own)
    return with_recorded_options(CheckedOptions(**given), output)


def test_an_option_that_is_not_repeated_is_replaced_by_what_it_set():
    origins = {"a": "settings", "b": "preset"}
    assert options(from_options=origins).settings == {"a": 1, "b": 1}
    assert options(from_options=origins, preset="7b", settings={"c": 2}).settings == {"a": 1, "c": 2}
    for name in ("base", "config", "preset"):
        sizes = options([name], format=Format.ADAPTER).settings
        assert list(sizes) == ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
        assert options([name], format=Format.ADAPTER, **{name: "given"}).settings == {}
        assert options([name]).settings == {}


def test_the_switches_that_follow_from_a_record():
    plain = options(base="given")
    assert (plain.no_metadata, plain.text_only, plain.no_diff_check, plain.adapter) == (False,) * 4
    assert (plain.no_weight_check, plain.allow_small_tokenizer, options().no_diff_check) == (True,) * 3
    for name in ("no_metadata", "text_only", "no_diff_check"):
        assert getattr(options([name], base="given"), name) is True
        assert getattr(options(base="given", **{name: True}), name) is True
    assert options(["metadata"]).no_metadata is True
    assert options(["metadata"], metadata="given").no_metadata is False


PARAMS = "streaming_params"


@pytest.mark.parametrize(
    ("saves", "step", "wanted"),
    [
        ([f"checkpoint_1/{PARAMS}", f"checkpoint_2/{PARAMS}"], 2, f"checkpoint_2/{PARAMS}"),
        ([f"checkpoint_1/{PARAMS}", f"checkpoint_2/{PARAMS}"], None, None),
        ([PARAMS], 1, None),
        ([f"{PARAMS}_1", PARAMS], 1, f"{PARAMS}_1"),
        ([f"{PARAMS}_1", f"checkpoint_2/{PARAMS}"], None, f"checkpoint_2/{PARAMS}"),
        ([f"{PARAMS}_1"], 1, None),
    ],
)
def test_the_save_that_a_record_means(tmp_path, saves, step, wanted):
    fill(tmp_path, dict.fromkeys(saves, b"abc"))
    record = SimpleNamespace(source={"name": PARAMS, "step": step})
    assert _recorded_save(list_run(str(tmp_path), BUDGET), record) == (wanted and str(tmp_path / wanted))
