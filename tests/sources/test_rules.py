"""What the names and times of files show: steps, launches, siblings, twins and kinds of folders."""

import os
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from streamconv import InputError, UsageError
from streamconv.formats.hf_folder import file_names
from streamconv.formats.views import Extent, StoredArray
from streamconv.settings.metadata import Metadata
from streamconv.sources import saves
from streamconv.sources.checkpoint_file import json_beside
from streamconv.sources.licences import licences_to_add
from streamconv.sources.runs import checked_step, list_run, may_be_unfinished
from streamconv.sources.siblings import about_sibling
from streamconv.sources.twins import differ
from streamconv.sources.unreadable import no_model_in, refuse_ungathered
from streamconv.storage import open_folder
from tests.support import fill
from tests.support.faulty_server import faulty_server
from tests.support.parsers import BUDGET, MemoryFile


@pytest.mark.parametrize(
    ("name", "own_step", "flags", "saved_at", "wanted"),
    [
        ("checkpoint_3/streaming_params_0", 8, {}, 100, 0),
        ("milestone_3/streaming_params", 8, {}, 100, 3),
        ("streaming_train_state", 8, {}, 100, 8),
        ("streaming_train_state", 8, {"ppo_epochs": 1}, 100, 9),
        ("checkpoint_3/other", None, {}, 105, 9),
        ("other", None, {}, 105.5, None),
        ("other", None, {}, None, 9),
    ],
)
def test_the_step_of_a_save(name, own_step, flags, saved_at, wanted):
    file = SimpleNamespace(location=f"/run/{name}", modified=100)
    assert saves.step_of(file, own_step, Metadata("file", 9, flags=flags, saved_at=saved_at)) == wanted


def test_params_beside_a_train_state_are_left_over(tmp_path):
    params = str(fill(tmp_path, {"streaming_train_state": b""}) / "streaming_params")
    for saves_state in (True, False):
        metadata = Metadata("file", flags={"checkpointer.save_optimizer_state": saves_state})
        assert saves.is_left_over(params, metadata) is saves_state
    for other in ("streaming_params_5", "streaming_train_state"):
        assert not saves.is_left_over(str(tmp_path / other), None)


def test_only_a_launch_from_a_train_state_resumes():
    for loaded, resumes in {"trainstate::a": True, "trainstate_params::a": False, "": False}.items():
        launch = saves.launch_of(Metadata("file", flags={"load_checkpoint": loaded}))
        assert (launch.loaded, launch.resumes) == (loaded, resumes)
    assert saves.launch_of(Metadata("file")) is None


def test_the_order_and_kinds_of_a_runs_saves(tmp_path):
    names = ["streaming_params_2", "streaming_train_state_2", "value_streaming_params_2"]
    names += ["checkpoint_10/streaming_train_state", "value_streaming_params_11", "streaming_params"]
    run = list_run(str(fill(tmp_path, dict.fromkeys(names, b"abc"))), BUDGET)
    assert [(each.name, each.size) for each in run.checkpoints] == [(name, 3) for name in names]
    assert [(each.step, each.kind, each.chosen) for each in run.checkpoints] == [
        (2, "params", True),
        (2, "train state", False),
        (2, "value params", False),
        (10, "train state", True),
        (11, "value params", False),
        (None, "params", False),
    ]
    os.utime(tmp_path / names[3], (86_400, 86_400))
    assert run.summary() == f"{tmp_path} (saved step 10 at 1970-01-02T00:00:00+00:00)"
    with pytest.raises(InputError, match=r"no metadata\.pkl gives the step of streaming_params in"):
        run.pick("latest")
    with pytest.raises(InputError, match="no checkpoint of step 11; its steps are 2, 10"):
        run.pick(11)


def test_only_the_newest_save_may_be_unfinished_and_only_for_an_hour(tmp_path, monkeypatch):
    names = ["checkpoint_1/streaming_params", "checkpoint_2/streaming_params", "streaming_params", "other"]
    fill(tmp_path, dict.fromkeys(names, b"abc"))
    assert [may_be_unfinished(str(tmp_path / name), BUDGET) for name in names] == [False, True, True, False]
    monkeypatch.setattr(time, "time", lambda: 4000)
    assert [saves.is_recent(modified) for modified in (None, 401, 400)] == [True, True, False]


def test_the_spellings_of_a_step():
    given = [None, np.int64(0), " 12 ", "Latest", "all", "milestones"]
    assert list(map(checked_step, given)) == [None, 0, 12, "latest", "all", "milestones"]
    for wrong in (-1, 1.0, True, "last", ""):
        with pytest.raises(UsageError, match="--step is"):
            checked_step(wrong)


def test_the_json_beside_a_checkpoint():
    assert json_beside("http://localhost/model?key=1") == "http://localhost/model.json?key=1"
    assert json_beside("/run/model?") == "/run/model?.json"


@pytest.mark.parametrize(
    ("named", "base", "is_sibling"),
    [
        ("org/Model-1B-Instruct", "/models/model_1b", True),
        ("org/model", "hf://org/model-chat", True),
        ("/models/model-it/tokenizer.model", "/models/model", True),
        ("/models/model-it/tokenizer.json", "/models/model", True),
        ("org/model-it", "/models/model-it", False),
        ("org/model-it", "/models/model-4bit", False),
        (None, "/models/model", False),
    ],
)
def test_a_base_that_is_the_sibling_of_the_named_one(named, base, is_sibling):
    assert len(about_sibling(named, base, "option", "answer")) == is_sibling


def stored(values, dtype):
    values = np.array(values, dtype)
    return StoredArray(
        MemoryFile(values.tobytes()), values.shape, values.dtype.name, (Extent(0, values.nbytes),)
    )


@pytest.mark.parametrize(("dtype", "bits"), [(bfloat16, 8), ("f2", 11), ("f4", 24)])
def test_twins_differ_by_no_more_than_rounding(dtype, bits):
    exact = stored([1 + 2.0**-bits, np.nan, 0], "f8")
    assert not differ(stored([1, np.nan, 0], dtype), exact, in_full=True)
    assert differ(stored([1], dtype), stored([1 + 1.5 * 2.0**-bits], "f8"), in_full=True)
    assert differ(stored([0], dtype), stored([1.5 * 2.0**-25], "f8"), in_full=True)
    assert differ(stored([1], dtype), stored([[1]], dtype), in_full=True)


def test_a_quick_look_at_twins_takes_their_first_and_last_rows():
    zeros = np.zeros((3, 65_536))
    for row, is_seen in enumerate([True, False, True]):
        other = zeros.copy()
        other[row, -1] = 1
        assert differ(stored(zeros, "f2"), stored(other, "f2"), in_full=False) is is_seen
        assert differ(stored(zeros, "f2"), stored(other, "f2"), in_full=True)
    assert not differ(stored([1], "i1"), stored([1], "f4"), in_full=True)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("model-00001-of-00002.safetensors", "lack their index"),
        ("global_step5/a", "DeepSpeed ZeRO"),
        ("__0_0.distcp", "an FSDP save"),
        ("manifest.ocdbt", "an Orbax checkpoint"),
        ("step-5/a", "one step's model"),
        ("model.gguf", "llama.cpp's format"),
    ],
)
def test_a_folder_of_another_kind(tmp_path, name, kind):
    assert kind in str(no_model_in(open_folder(str(fill(tmp_path, {name: b""})))))


def test_a_folder_without_a_model_shows_its_likeliest_files_first(tmp_path):
    fill(tmp_path, dict.fromkeys(["a.json", "z.dat", ".hidden", "run10/a", "run9/a"], b""))
    assert str(no_model_in(open_folder(str(tmp_path)))).endswith("has z.dat, a.json, run9/, run10/")


def test_weights_that_were_not_gathered():
    folder = SimpleNamespace(name="folder")
    flat = ["_flat_param", "embed_tokens.weight", "wte.weight", "q_proj.weight", "lm_head.weight"]
    for name, values in {"norm.weight": [], **{name: [1] for name in flat}}.items():
        with pytest.raises(InputError, match="not gathered"):
            refuse_ungathered(folder, {name: stored(values, "f4")})
    refuse_ungathered(folder, {"norm.weight": stored([1], "f4"), "buffer": stored([], "f4")})
    with pytest.raises(InputError, match="hold no tensors"):
        refuse_ungathered(folder, {})


def test_each_kind_of_licence_is_the_sources_or_else_the_bases(tmp_path):
    own = fill(tmp_path / "own", {"Licence.md": "own", "NOTICE": "own", "unlicensed": "own"})
    base = fill(tmp_path / "base", dict.fromkeys(["LICENSE", "NOTICE.txt", "USE_POLICY.md"], "base"))
    source, base = (SimpleNamespace(given_folder=str(folder)) for folder in (own, base))
    found = licences_to_add(SimpleNamespace(source=source, base=base), ["notice"])
    assert found == {"Licence.md": b"own", "USE_POLICY.md": b"base"}


def test_the_names_that_are_asked_for_in_a_folder_that_cannot_be_listed():
    licences = {"LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"}
    weights = {"consolidated.00.pth", "consolidated.01.pth", "consolidated.safetensors", "flax_model.msgpack"}
    weights |= {"flax_model.msgpack.index.json", "adapter_config.json", "adapter_model.bin"}
    with faulty_server(dict.fromkeys([*licences, *weights, "other"], b"text")) as server:
        assert set(file_names(open_folder(server.url + "/"))) == weights
        inputs = SimpleNamespace(source=SimpleNamespace(given_folder=server.url + "/"), base=None)
        assert licences_to_add(inputs, []).keys() == licences


def test_a_save_of_one_step_from_two_launches(tmp_path):
    for folder, loaded in {"checkpoint_1": "params::base", "milestone_1": ""}.items():
        metadata = pickle.dumps({"step": 1, "variant": {"load_checkpoint": loaded}})
        fill(tmp_path / folder, {"streaming_params": b"abc", "metadata.pkl": metadata})
    with pytest.raises(InputError, match=r"loaded params::base; milestone_1.* loaded nothing"):
        list_run(str(tmp_path), BUDGET).pick(1)


@pytest.mark.parametrize(("newest", "is_refused"), [(2, False), (3, True)])
def test_a_save_of_an_unknown_step_matters_only_if_it_may_be_the_newest(tmp_path, newest, is_refused):
    files = {"streaming_params": b"abc", "streaming_params_2": b"abc"}
    os.utime(
        fill(tmp_path, files | {"metadata.pkl": pickle.dumps({"step": newest})}) / "streaming_params", (1, 1)
    )
    run = list_run(str(tmp_path), BUDGET)
    if is_refused:
        with pytest.raises(InputError, match="is of step 3, but was written after it"):
            run.pick(3)
    else:
        assert run.pick("latest").name == "streaming_params_2"
