"""Which keys of a config are refused, carried over, passed over or asked about."""

import pytest

from streamconv.families.gptj import GptJ
from streamconv.families.llama import Llama
from streamconv.families.mistral import Mistral
from streamconv.settings.foreign_keys import is_harmless, refuse_foreign_keys
from streamconv.settings.generation import generation_keys
from streamconv.settings.other_keys import carried_keys, suspicious_keys, unread_trainer_keys
from streamconv.weights.peft_config import PeftConfig


def each(names, value):
    return dict.fromkeys(names.split(), value)


IDLE_VALUES = {
    **each("add_cross_attention alibi attention_bias bias is_encoder_decoder mlp_bias qk_layernorm", False),
    **each("qkv_bias rope_interleaved use_bidirectional_attention use_qk_norm", False),
    **each("embedding_multiplier logit_scale logits_scaling partial_rotary_factor residual_multiplier", 1),
    **each("rope_ratio rotary_pct scale_emb", 1),
    **each("fusion_config per_layer_config pruned_heads", {}),
    **each("attention_chunk_size attention_multiplier attn_logit_softcapping clip_qkv decoder", None),
    **each("default_rope_type default_theta dim_model_base final_logit_softcapping generator", None),
    **each("kv_sharing_modes mtp_layer_types no_rope_layers num_experts num_local_experts", None),
    **each("query_pre_attn_scalar scale_depth text_config", None),
    "is_causal": True,
    "num_kv_shared_layers": 0,
}


def test_a_key_of_another_architecture_passes_only_while_it_is_switched_off():
    refuse_foreign_keys(Mistral, IDLE_VALUES | {"own": 2})
    for key in IDLE_VALUES:
        with pytest.raises(ValueError, match=f"^{key} is 2, which changes"):
            refuse_foreign_keys(Mistral, {key: 2})


@pytest.mark.parametrize(
    ("family", "key", "value", "others", "wanted"),
    [
        (Llama, "sliding_window", 8, {"max_position_embeddings": 8}, True),
        (Llama, "sliding_window", 8, {"max_position_embeddings": 9}, False),
        (Llama, "sliding_window", 8, {"max_position_embeddings": 9, "max_sequence_length": 8}, True),
        (Llama, "sliding_window", 8, {}, False),
        (Llama, "sliding_window", 8, {"use_sliding_window": False}, True),
        (Llama, "sliding_window", 8, {"layer_types": ["full_attention"]}, True),
        (Llama, "layer_types", ["full_attention"], {}, True),
        (Llama, "layer_types", ["sliding_attention"], {}, False),
        (Llama, "layer_types", ["sliding_attention"], {"use_sliding_window": False}, True),
        (Mistral, "layer_types", ["sliding_attention"], {}, True),
        (Mistral, "layer_types", ["sliding_attention", "full_attention"], {}, False),
        (GptJ, "num_heads", 4, {"n_head": 4}, True),
        (GptJ, "num_heads", 4, {"n_head": 2}, False),
        (Llama, "own", 1, {}, None),
    ],
)
def test_keys_that_are_harmless_only_beside_others(family, key, value, others, wanted):
    assert is_harmless(key, value, family, {key: value, **others}) is wanted


def test_only_keys_that_nothing_else_writes_are_carried_over():
    dropped = """
        max_sequence_length theta use_hf_rotary_emb use_scaled_rope pos_interpolation attention_dim
        hidden_activation rope_parameters layer_types auto_map dtype torch_dtype transformers_version
        tokenizer_class streamconv _name_or_path Rope_Theta n_embd top_k min_length scan_layers mesh_dim
    """
    assert carried_keys(each(f"{dropped} Own use_cache", 1)) == {"Own": 1, "use_cache": 1}


def test_the_keys_of_a_config_that_steer_generating():
    kept = each("use_cache output_attentions output_hidden_states eos_token_id top_k min_length", 1)
    assert generation_keys(kept | {"top_p": None, "vocab_size": 1}) == kept


def asked(**keys):
    return [question.answer for question in unread_trainer_keys(keys, keys, Llama, "file")]


def test_a_trainers_key_is_asked_about_unless_it_is_known_to_be_idle():
    for value in (None, "", "none", "None", [], {}, ()):
        assert asked(own=value) == []
    for value in ("standard", "blockwise", "ring_standard", "ring_blockwise"):
        assert asked(attention_type=value) == []
    assert asked(own=False, other=0, attention_type="local") == ["own", "other", "attention_type"]
    assert asked(top_k=5, dtype="bf16", remat_block="x", attn_pdrop=0.1, alibi=False) == []
    usual = each("lora_use_rslora tied_embeddings use_biases use_hf_rotary_emb use_scaled_rope", False)
    usual |= {"causal": True, "rotary": True}
    assert asked(**usual) == []
    assert asked(**{key: not value for key, value in usual.items()}) == list(usual)


@pytest.mark.parametrize(
    ("config", "worry"),
    [
        ({"quantization_config": {"bits": 4}}, "are quantized"),
        ({"compression_config": {"bits": 4}}, "are quantized"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "model code of its own"),
        ({"rope_thetta": 1}, "did you mean rope_theta?"),
        ({"quantization_config": None}, None),
        ({"auto_map": {"AutoTokenizer": "own.Tokenizer"}}, None),
        ({"rope_thetta": 1, "rope_theta": 1}, None),
        ({"own": {"AutoModel": 1}, "sep_token_id": 1, "rope_parameters": {}}, None),
    ],
)
def test_the_keys_of_a_folder_that_are_asked_about(config, worry):
    found = [worry in question.worry for question in suspicious_keys(config, Llama, "file")]
    assert found == ([True] if worry else [])


def test_a_key_of_an_adapter_is_asked_about_only_while_it_is_switched_on():
    config = PeftConfig("file", {"peft_type": "LORA", "r": 4, "new": 1, "off": False, "use_dora": False})
    assert [question.answer for question in config.unread_keys()] == ["new"]
