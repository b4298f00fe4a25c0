"""Builds any causal or image-text family of the installed transformers as a tiny random model.

Each family's default config is shrunk by the names of its fields. What that gets wrong is set right
in `FIXES`.
"""

import copy
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY, DEPTH, MOST_WEIGHTS = 288, 4, 40e6
# Longer than the product's own probes, as a real window is, and shorter than the sweep's texts.
WINDOW = 24
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>a:{% endif %}"
)

_DEPTH = r"(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)?layers?|depth|num_blocks"
# Fields that some defaults leave as None, and then need.
_NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|indexer_(n_|head|b).*"
# The first pattern that matches a field's whole name gives its value.
SIZES = {
    r"vocab_size(_per_layer_input)?|decoder_vocab_size": VOCABULARY,
    r"unpadded_vocab_size": VOCABULARY - 8,
    r".*vocab.*|codebook_size|num_embeddings": 64,
    r"(n_|num_expert_|topk_|mamba_n_?|o_)groups?": 1,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"(num|n|moe_num)(_local|_routed)?_experts|zero_expert_num": 4,
    r"mamba_(n|num)_heads": 8,
    r"index(er)?_n(um)?_heads": 32,  # with few, many scores are 0, and top-k breaks ties at will
    r".*(heads?)_(dim|size)|.*[dm]_head|d_kv|kv_channels|mamba_headdim": 16,
    r".*_heads|n_head": 4,
    r".*(intermediate|ffn|_ff|dff|feed_forward|mlp_dim|d_inner|moe_hidden|expert_dim).*": 48,
    r".*_rank|.*lowrank|.*state_size|mamba_d_state|rotary_dim|hidden_size_per_layer_input": 8,
    r".*(hidden|embedding|embed|emb|proj|projection|model)_(size|dim)": 64,
    r"d_model|n_embd|lru_width|adapter_(in|out)(put)?_(size|dim)": 64,
    r"(sliding_|attention_|keep_)?window(_size)?|attention_chunk_size|local_attention": WINDOW,
    r"index_topk|indexer_budget": WINDOW,
    r"(mamba_)?chunk_size": 16,
}
# Each family's code takes those that it knows, so that a forgotten one shows in the logits.
LOGITS = {
    "logits_scaling": 3.0,
    "logit_scale": 0.3,
    "lm_head_multiplier": 0.3,
    "final_logit_softcapping": 4.0,
    "logits_soft_cap": 4.0,
    "output_logit_soft_cap": 4.0,
}
_WHERE_KNOWN = {"is_decoder": True, "first_k_dense_replace": 1}
TOKENS = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}


def _rope(**parameters: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **parameters}}


_MROPE = ["cosmos3_edge", "glm4v", "glm_ocr", "hy_v4_vl", "paddleocr_vl", "qwen2_vl", "qwen2_5_vl"]
_MROPE = [f"{name}_text" for name in (*_MROPE, "qwen2_5_omni")]
_IMAGE_TOKENS = {"<image>": 270, "IMGIMGBZ": 271, "<|extra_200|>": 272}
_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128}
_ZAMBA |= {"attention_head_dim": 32, "num_key_value_heads": 4}
_LONGROPE = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_type": "longrope"}
# By model type, of a whole config or of a part.
FIXES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(_MROPE, _rope(mrope_section=[2, 3, 3])),
    **{name: {"vocabulary_map": _IMAGE_TOKENS} for name in ["chameleon", "emu3"]},
    **{name: {"base_channels": 32} for name in ["chameleon_vqgan", "emu3_vqgan", "janus_vqgan"]},
    **{name: {"vision_feature_layer": [0]} for name in ["molmo2_adapter", "molmo3_adapter"]},
    "apertus1p5_vision_tokenizer": {"base_channels": 32, "codebook_size": 8},
    "apertus1p5": {"image_token_offset": 272, "audio_token_offset": 280},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope()["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "index_topk": 6,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    },
    "doge": {"keep_window_size": 2048},  # past it, equal tokens tie in its top-k
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_vl_text": _rope(mrope_section=[2, 2, 2, 2]),
    "wavtokenizer_encoder": {"codebook_dim": 64, "codebook_size": 8},
    "radio": {"video_temporal_patch_size": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": _ALTERNATING},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "ernie4_5_vl_moe_text": _rope(mrope_section=[3, 3, 2]) | {"moe_intermediate_size": [32, 16]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": _ALTERNATING},
    "glm4v_moe_text": _rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5),
    "glm5_next_text": {"index_kpool": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/1"},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2, 1], "index_compression": 4}
    | {"num_attention_heads": 32, "num_key_value_heads": 1}
    | {"layer_types": ["sliding_attention", "indexed_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "mistral4": {"head_dim": 32},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "muse_spark_audio": {"hidden_sizes": [16], "depths": [1], "patch_sizes": [4]},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * DEPTH},
    "roc_bert": {"shape_vocab_size": VOCABULARY, "pronunciation_vocab_size": VOCABULARY},
    "step3p5": {"sliding_window": WINDOW},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"n_mamba_heads": 8, "num_query_groups": 4},
}
# Further configs of a family, as changes to its text config.
VARIANTS: dict[str, dict[str, Any]] = {
    "gemma4+shared_kv": {"num_kv_shared_layers": 2, "layer_types": _ALTERNATING},
    "gemma4+moe": {"enable_moe_block": True, "moe_intermediate_size": 32, "attention_k_eq_v": True}
    | {"num_experts": 4, "top_k_experts": 2, "hidden_size_per_layer_input": 0},
    "phi3+longrope": _rope(**_LONGROPE) | {"original_max_position_embeddings": 41},
}


def families() -> list[str]:
    return sorted({*CAUSAL, *IMAGE_TEXT, *VARIANTS})


def tiny_values(config: Any, depth: int, changes: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make a small config of this one's class."""
    stored, values = config.to_dict(), {}
    is_text = config.get_text_config() is config
    layers = next((stored[key] for key in stored if re.fullmatch(_DEPTH, key)), None)
    by_layer = {
        key: value for key, value in stored.items() if type(value) is list and len(value) == layers
    }
    kept = _varied_layers(by_layer, depth) if by_layer and layers > depth else None
    for key, value in stored.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(part := vars(config).get(key), transformers.PreTrainedConfig):
            holds_text = config.get_text_config() in (part, part.get_text_config())
            own = tiny_values(part, *((depth, changes) if holds_text else (1, {})))
            values[key] = own | ({"model_type": part.model_type} if part.model_type else {})
        elif key in TOKENS:
            values[key] = TOKENS[key]
        elif type(value) is int and re.search(r"token_(id|index)$", key) and value >= 0:
            values[key] = 262 + len(values) % 16
        elif key in LOGITS:
            values[key] = LOGITS[key]
        elif type(value) is int and re.fullmatch(_DEPTH, key):
            values[key] = depth
        elif key in by_layer and kept and size and type(value[0]) is int:
            values[key] = [size] * depth
        elif key in by_layer and kept and value != list(range(layers)):
            values[key] = [value[layer] for layer in kept]
        elif value is None and re.fullmatch(_NEEDED, key):
            values[key] = size
        elif type(value) is int and value > 0 and size and key != "qk_head_dim":
            values[key] = min(size, value) if size < 8 else size
    if "num_key_value_heads" in values and "kv_lora_rank" not in values:
        values["num_key_value_heads"] = 2
    values |= {key: value for key, value in _WHERE_KNOWN.items() if key in stored}
    fixes = FIXES.get(config.model_type, {}) | (changes if is_text else {})
    return values | copy.deepcopy(fixes)


def _varied_layers(by_layer: dict[str, list[Any]], depth: int) -> list[int]:
    """Choose layers of as many kinds as fit, and the last."""
    rows = list(zip(*by_layer.values(), strict=True))
    firsts = [layer for layer, row in enumerate(rows) if rows.index(row) == layer]
    return [*sorted(list(dict.fromkeys([*firsts, *range(depth)]))[: depth - 1]), len(rows) - 1]


def build(family: str) -> Any:
    kind = family.partition("+")[0]
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**tiny_values(config_class(), DEPTH, VARIANTS.get(family, {})))
    # Checkpoints of a family that is in both lists come with their vision tower.
    model_class = getattr(transformers, IMAGE_TEXT.get(kind) or CAUSAL[kind])
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in model_class(config).named_parameters()}
    if sum(sizes.values()) > MOST_WEIGHTS:
        raise ValueError(f"{sum(sizes.values()):,} weights, most in {max(sizes, key=sizes.get)}")
    torch.manual_seed(0)
    model = model_class(config).eval().requires_grad_(False)
    for weight in model.parameters():  # so that no gate is shut, and the context matters
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    for module in model.modules():  # as loading does in some families
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0
    return model


def save(model: Any, folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<start>", "<end>", "<pad>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    model.save_pretrained(folder)
