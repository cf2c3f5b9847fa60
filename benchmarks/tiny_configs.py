"""Shrink any transformers config to a model of a few thousand weights, by the names of its fields."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, BLOCKS = 272, 4
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
    "num_blocks",
]
SIZES = {
    32: "hidden_size n_embd d_model emb_dim embed_dim word_embed_proj_dim embedding_size embedding_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size dim_model hidden_dim block_dim conv_dim",
    64: "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size mlp_dim mamba_d_ssm feed_forward_size d_ff",
    16: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank state_size mamba_d_state ssm_state_size "
    "chunk_size mamba_chunk_size mamba_d_head mamba_head_dim mamba_headdim head_dim global_head_dim v_head_dim "
    "kv_channels linear_key_head_dim linear_value_head_dim index_head_dim dim_head d_head swa_head_dim qk_head_dim "
    "hidden_size_per_layer_input attention_head_dim linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window time_step_rank mamba_dt_rank adapter_rank",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads "
    "zero_expert_num",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts "
    "linear_num_key_heads index_n_heads "
    "linear_num_value_heads num_kv_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts first_k_dense_replace",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    256: "max_position_embeddings n_positions",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()} | dict.fromkeys(DEPTHS, BLOCKS)
# What the names alone get wrong.
OWN: dict[str, dict[str, Any]] = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 64},
    },
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "moshi": {"sliding_window": 256},  # only its cache slides, and the real one's is as long as its context
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"mamba_headdim": 16, "attention_hidden_size": 64, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
UNSET = "head_dim", "num_key_value_heads", "mamba_d_head"  # which some configs leave to be filled in


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    blocks = next((settings[key] for key in DEPTHS if settings.get(key)), None)
    found = {}
    for key, value in settings.items():
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)
        elif key in SMALL and (
            type(value) is int or value == "auto" or key in UNSET or (value is None and "expert" in key)
        ):
            value = SMALL[key] if value != 0 else 0
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            value = {"bos": 256, "eos": 257, "pad": 0}.get(key[:3], 260)
        elif isinstance(value, list) and len(value) == blocks:  # keep one block of each kind
            kinds = [x for at, x in enumerate(value) if x not in value[:at]]
            value = [SMALL[key]] * BLOCKS if key in SMALL else (kinds * BLOCKS)[:BLOCKS]
        found[key] = True if key == "is_decoder" else value
    if settings.get("qk_rope_head_dim") and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        found["head_dim"] = found["qk_rope_head_dim"]
    return found


def tiny_model(kind: str) -> Any:
    """Random, in fp32."""
    config = transformers.CONFIG_MAPPING[kind]
    config = config.from_dict(_shrunk(config().to_dict()) | OWN.get(kind, {}))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > 3e7:
        raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for parameter in model.parameters():  # constants and small weights would hide mistakes
        parameter += 0.05 * torch.randn_like(parameter)
    return model


def byte_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
