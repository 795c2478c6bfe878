"""Which keys each trainer reads, for a run's metadata and for the lines that `to-easylm` prints."""

import json
import pickle
import shutil

import pytest

import streamconv
from streamconv.basics.memory import Budget, BudgetError
from streamconv.formats.pickle_data import read_pickle
from tests.support import CASES, DATA, config_of, edit, expected, fill
from tests.support.checkpoints import SETTINGS, random_params, save
from tests.support.hollow import hollow_checkpoint

# What a run's config holds after an import, once the user has changed the keys that the trainer reads.
STALE = SETTINGS | {"max_position_embeddings": 256, "max_sequence_length": 1024, "theta": 10_000}
STALE |= {"use_scaled_rope": False, "use_hf_rotary_emb": False, "scan_layers": False}
TULU = dict.fromkeys(["num_epochs", "llama.rope_theta", "llama.use_hf_rotary_emb", "llama.use_scaled_rope"])


def inspect_run(folder, flags, **config):
    save(folder / "streaming_params", random_params())
    (folder / "metadata.pkl").write_bytes(pickle.dumps({"variant": flags, "llama_config": STALE | config}))
    return streamconv.inspect(folder)


@pytest.mark.parametrize(
    ("flags", "config", "wanted"),
    [
        (TULU, {"rope_theta": 5e5}, {"rope_theta": 5e5, "max_position_embeddings": 1024}),
        (TULU, {"theta": 5e5}, {"rope_theta": 1e4}),
        (TULU, {"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": None}),
        (TULU, {"use_hf_rotary_emb": True}, {"rope_layout": "half"}),
        ({"num_epochs": 1, "llama.rope_theta": 1}, {"use_scaled_rope": True}, {"rope_scaling": None}),
        ({"modality": "text"}, {"theta": 1e7}, {"rope_theta": 1e7, "max_position_embeddings": 1024}),
        (
            {"modality": "text"},
            {"rope_theta": 5e5, "use_scaled_rope": True},
            {"rope_theta": 1e4, "rope_scaling": None},
        ),
        ({}, {}, {"rope_theta": 1e4, "max_position_embeddings": 1024}),
    ],
)
def test_only_the_keys_that_the_trainer_read_count(tmp_path, flags, config, wanted):
    settings = inspect_run(tmp_path, flags, **config).settings
    assert {key: settings[key].value for key in wanted} == wanted


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 5e5, "theta": 5e5},
        {"theta": 5e5},
        {"use_scaled_rope": True},
        {"use_hf_rotary_emb": True},
    ],
)
def test_it_asks_where_the_trainer_cannot_be_told_and_that_matters(tmp_path, config):
    assert "for upstream or --set" in inspect_run(tmp_path, {}, **config).problem


def test_the_real_run_whose_theta_nobody_read_asks(cli, out):
    cli("convert", DATA / "unread_theta", out).refused(
        "EasyLM 2023 ignores that", "rope_theta=10000 for upstream"
    )


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "reverse_gqa/hf", tmp_path / "hf")


def trainers_of(folder):
    return {trainer.name: trainer for trainer in streamconv.inspect(folder).trainers}


def test_each_trainer_gets_the_tokenizer_in_the_form_that_it_takes(tmp_path, out):
    streamconv.convert(DATA / "sample", out, tokenizer=DATA / "sample/tokenizer.model")
    trainers = trainers_of(out)
    assert not any(trainer.problem for trainer in trainers.values())
    assert f"--tokenizer.vocab_file={out}/tokenizer.model" in trainers.pop("EasyLM 2023").flags
    assert all(f"--tokenizer={out}" in trainer.flags for trainer in trainers.values())
    assert "--update_llama_config=dict(scan_layers=False)" in trainers["LWM"].flags
    assert "base_params::" in trainers["antra-tess's fork"].advice
    (out / "tokenizer.json").unlink()
    assert trainers_of(out)["Tulu"].flags[-1].endswith("model.easylm.tokenizer")


def test_where_no_trainer_can_run_a_model_the_advice_works(cli, folder, out):
    edit(
        folder / "config.json",
        rope_scaling=expected("tulu_scaled_rope")["config"]["rope_scaling"] | {"factor": 32},
    )
    (note,) = streamconv.inspect(folder).notes
    assert "Tulu comes nearest" in note
    assert "import it with --set rope_scaling=null" in note
    assert "For Tulu" in cli("to-easylm", folder, out, "--set", "rope_scaling=null", "--trainer=tulu").out


def test_a_mistrals_window_passes_through_import_and_training(folder, tmp_path):
    edit(folder / "config.json", model_type="mistral", architectures=None, sliding_window=32)
    run = tmp_path / "run"
    streamconv.to_easylm(folder, run / "streaming_params")
    config = json.loads((run / "streaming_params.json").read_text())
    streamconv.verify(folder, run / "streaming_params")
    (run / "streaming_params.json").unlink()
    for context, window in ((32, 32), (64, None)):
        metadata = {"mistral_config": config | {"max_sequence_length": context}}
        (run / "metadata.pkl").write_bytes(pickle.dumps(metadata))
        assert streamconv.inspect(run).settings["sliding_window"].value == window


def test_gemmas_legacy_activation_is_tanh_for_the_trainer_and_on_the_way_back(tmp_path, out):
    source, run = CASES / "gemma_legacy_act/hf", tmp_path / "run"
    (trainer,) = streamconv.to_easylm(source, run / "streaming_params").trainers
    assert f'from_pretrained("{run}/streaming_params.json")' in trainer.advice
    config = config_of(run, "streaming_params.json")
    assert config["hidden_act"] == "gelu_new"  # The same function, under the name that its Flax knows.
    (run / "metadata.pkl").write_bytes(pickle.dumps({"gemma_config": config}))
    streamconv.convert(run, out, config=source)
    assert config_of(out)["hidden_act"] == config_of(out)["hidden_activation"] == "gelu_pytorch_tanh"


@pytest.mark.parametrize(
    "harmless",
    [
        {"hidden_act": "swish"},
        {"sliding_window": 4096, "max_position_embeddings": 4096},
        {"sliding_window": 8, "use_sliding_window": False},
        {"is_causal": True, "layer_types": ["full_attention"] * 2, "pretraining_tp": 2},
        {"theta": 5, "use_scaled_rope": True},  # transformers knows neither.
    ],
)
def test_config_values_that_change_nothing_convert(folder, out, harmless):
    edit(folder / "config.json", **harmless)
    settings = streamconv.to_easylm(folder, out).settings
    assert (settings["rope_theta"].value, settings["rope_scaling"].value) == (10_000, None)


@pytest.mark.parametrize(
    "harmful",
    [{"sliding_window": 8}, {"is_causal": False}, {"layer_types": ["full_attention", "sliding_attention"]}],
)
def test_config_values_that_change_the_computation_are_refused(cli, folder, out, harmful):
    edit(folder / "config.json", **harmful)
    cli("to-easylm", folder, out).refused(*harmful, "changes the computation")


@pytest.mark.parametrize(
    ("preset", "vocab"),
    [
        ("llama3_8b", 128_264),
        ("llama3_8b", 128_248),
        ("7b", 128_256),
        ("llama32_1b", 128_256),
        ("llama32_3b", 32_000),
    ],
)
def test_rope_scaling_is_asked_for_with_llama_3s_vocabulary_or_3_2s_shapes(tmp_path, preset, vocab):
    source = hollow_checkpoint(tmp_path / "model", preset, vocab=vocab)
    problem = streamconv.inspect(
        source, settings={"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    ).problem
    assert "--set rope_scaling=" in problem


@pytest.mark.parametrize(("vocab", "wanted"), [(32_001, (1, 2)), (64_256, (1, 2)), (49_152, (None, None))])
def test_bos_and_eos_are_assumed_only_for_a_known_vocabulary(tmp_path, vocab, wanted):
    found = streamconv.inspect(hollow_checkpoint(tmp_path / "model", "debug", vocab=vocab), preset="debug")
    assert (found.settings["bos_token_id"].value, found.settings["eos_token_id"].value) == wanted
    assert any("--set eos_token_id=N" in note for note in found.notes) == (wanted[1] is None)


@pytest.mark.parametrize(("trained_with", "wanted"), [(0, [2, 0]), (2, 2), (77, 2)])
def test_the_runs_own_eos_stays_if_it_is_a_special_token(tmp_path, out, trained_with, wanted):
    run = shutil.copytree(DATA / "sample", tmp_path / "run")
    config = read_pickle((run / "metadata.pkl").read_bytes())["llama_config"]
    plain = {key: value for key, value in config.items() if isinstance(value, (int, float))}
    fill(run, {"metadata.pkl": pickle.dumps({"llama_config": plain | {"eos_token_id": trained_with}})})
    streamconv.convert(run, out, tokenizer=run / "tokenizer.model")
    assert config_of(out, "generation_config.json")["eos_token_id"] == wanted


def test_metadata_of_an_unknown_model_type_is_read_as_the_user_says(cli, tmp_path, out):
    inspect_run(tmp_path, {}, model_type="myllama")
    cli("convert", tmp_path, out).refused("seems to be myllama")
    assert streamconv.convert(tmp_path, out, settings={"model_type": "llama"}).settings["head_dim"].value == 4


def test_a_mistral_folder_agrees_with_its_own_config(folder, out):
    edit(folder / "config.json", model_type="mistral", architectures=None, sliding_window=8)
    assert streamconv.convert(folder, out, config=folder).settings["sliding_window"].value == 8


def test_a_tokenizer_that_the_trainers_cannot_load_is_written_beside_the_checkpoint(cli, tmp_path, out):
    folder = tmp_path / "new"
    streamconv.convert(DATA / "sample", folder, tokenizer=DATA / "sample/tokenizer.model")
    assert f"--tokenizer={folder}\n" in cli("to-easylm", folder, out, "--trainer=Easylm-2024").out
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    assert f"--tokenizer={out}.tokenizer" in cli("to-easylm", folder, out, "--trainer=tulu").out
    beside = tmp_path / "out.tokenizer"
    assert config_of(beside, "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "recorded checksums" in cli("verify", folder, out).out
    edit(beside / "tokenizer_config.json", eos_token="<s>")
    cli("verify", folder, out).refused("tokenizer_config.json has changed")


def test_one_trainer_by_name(cli, out):
    cli("to-easylm", DATA / "gqa", out, "--trainer=easylm").refused("easylm-2024", "antra-tess", code=2)
    cli("to-easylm", DATA / "gqa", out, "--trainer=lwm").refused("LWM would run this model wrongly")
    assert not out.exists()
    assert cli("to-easylm", DATA / "gqa", out, "--trainer=antra-tess").out.count("python -m") == 1


def test_a_budget_that_the_trainers_tokenizer_exceeds_is_refused(cli, tmp_path, out, monkeypatch):
    def require(self, amount, activity):
        if "tokenizer" in activity:
            raise BudgetError(f"too small for {activity}")

    folder = tmp_path / "new"
    streamconv.convert(DATA / "sample", folder, tokenizer=DATA / "sample/tokenizer.model")
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    monkeypatch.setattr(Budget, "require", require)
    cli("to-easylm", folder, out).refused("too small", code=2)
    assert not out.exists()


def test_one_command_is_printed_and_the_other_trainers_are_named(cli, out):
    printed = cli("to-easylm", DATA / "sample", out).out
    assert (printed.count("python -m"), "For EasyLM 2024," in printed) == (1, True)
    assert "--trainer and one of: easylm-2023, lwm, tulu, antra-tess" in printed
    assert len(streamconv.to_easylm(DATA / "sample", out).trainers) == 5
