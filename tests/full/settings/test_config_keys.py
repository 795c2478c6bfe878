"""Every config attribute that transformers reads is honoured, refused, or known to be harmless."""

import json
import subprocess
import sys

import pytest
import transformers

import streamconv
from streamconv.families import FAMILIES
from streamconv.settings.checks import checks_of
from tests.support import ROOT, TOOLS, config_of, fill
from tests.support.families import tiny_checkpoint

# tests/settings/test_settings.py and tests/conversion/test_trainers.py show how each of these is read.
HONOURED_UNDER_ANOTHER_NAME = {"rope_parameters", "hidden_activation", "auto_map"}
HARMLESS = {
    "they act only in training": "attention_dropout attn_pdrop embd_pdrop resid_pdrop gradient_checkpointing "
    "initializer_range problem_type",
    "they split the same sums among devices or steps": "base_model_ep_plan base_model_fsdp_plan "
    "base_model_pp_plan base_model_tp_plan chunk_size_feed_forward pretraining_tp",
    "they choose what a call returns": "output_attentions output_hidden_states return_dict torchscript "
    "use_cache use_return_dict",
    "the tensors show them": "dtype id2label label2id num_labels",
    "they describe the file": "name_or_path transformers_version",
    "they belong to the class, or follow from other keys": "ignore_keys_at_rope_validation is_heterogeneous "
    "sub_configs sub_configs_defaults",
    "only a model with images uses them": "vision_aspect_ratio vision_feature_layer "
    "vision_feature_select_strategy",
    "they say how to sample, and change no logit": " ".join(transformers.GenerationConfig().to_dict()),
}


@pytest.mark.parametrize("python", [TOOLS / "transformers4/bin/python", sys.executable], ids=["4", "5"])
def test_no_key_slips_through(tmp_path, python):
    folders = {}
    for family in FAMILIES:
        folder = tmp_path / family.__name__
        _, settings = tiny_checkpoint(family, folder / "checkpoint")
        folders[streamconv.convert(folder / "checkpoint", folder / "hf", settings=settings).output] = family
    probe = [python, ROOT / "tests/support/probe_config_keys.py", *folders]
    read = json.loads(subprocess.run(probe, check=True, stdout=subprocess.PIPE).stdout)

    harmless, slipped = {key for keys in HARMLESS.values() for key in keys.split()}, set()
    for name, family in folders.items():
        folder = tmp_path / family.__name__ / "hf"
        config = config_of(folder)
        assert "hidden_size" in read[name] or "n_embd" in read[name]
        for key in set(read[name]) - checks_of(family).keys() - HONOURED_UNDER_ANOTHER_NAME - harmless:
            fill(folder, {"config.json": config | {key: 3}})
            if key not in (streamconv.inspect(folder).problem or ""):
                slipped.add((family.title, key))
    assert slipped == set()
