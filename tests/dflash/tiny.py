"""Tiny random targets, a byte-level tokenizer and a data set that is easy to learn."""

import copy
import dataclasses
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dflash_reference._decoding.draft_runner import DraftRunner
from dflash_reference._drafters.architectures import (
    build_drafter,
    initial_weights,
    with_architecture,
)
from dflash_reference._drafters.config import FULL, SLIDING, DrafterConfig
from dflash_reference._drafters.masks import Blocks

CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role[0] }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>a\n{% endif %}"
)
VOCABULARY = 264  # 256 bytes, 2 special tokens and spare rows

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # large enough for the context to matter
    "bos_token_id": None,
    "eos_token_id": 257,
}
_HYBRID = {
    **_TEXT,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}

TARGETS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**_TEXT, tie_word_embeddings=True)
    ),
    "qwen3": lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_TEXT)),
    "qwen3_5": lambda: transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_HYBRID)),
    "qwen3_5_nested": lambda: transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=_HYBRID, vision_config=_VISION)
    ),
    "mistral_sliding": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**_TEXT, sliding_window=8)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=VOCABULARY,
            n_embd=32,
            n_layer=2,
            n_head=2,
            n_positions=96,
            bos_token_id=256,
            eos_token_id=257,
        )
    ),
}


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MORE_TARGETS = {
    "qwen2": lambda: transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**_TEXT)),
    "qwen3_moe": lambda: transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**_TEXT, **_EXPERTS)
    ),
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeForCausalLM(
        transformers.Qwen3_5MoeTextConfig(**_HYBRID, **_EXPERTS, shared_expert_intermediate_size=32)
    ),
}


_WINDOWED = {**_TEXT, "sliding_window": 16}
_GEMMA_4 = {
    **_WINDOWED,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
}
_GEMMA_4_MOE = {"enable_moe_block": True, "top_k_experts": 2, "num_kv_shared_layers": 0, **_EXPERTS}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
_TOWER |= {"num_attention_heads": 2, "patch_size": 14}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_PHI = {**_TEXT, "head_dim": 8, "pad_token_id": None, "rope_parameters": _LONGROPE}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16}
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 4}
# Each is a model type and its config.
_FAMILIES = {
    "gemma4": ("gemma4_text", _GEMMA_4),
    "gemma4_moe_nested": ("gemma4", {"text_config": _GEMMA_4 | _GEMMA_4_MOE}),
    "gemma3n": ("gemma3n_text", _GEMMA_4),
    # This wrapper ignores the cap.
    "gemma3_nested": (
        "gemma3",
        {"text_config": _WINDOWED | {"final_logit_softcapping": 3.0}, "vision_config": _TOWER},
    ),
    "mistral3": ("mistral3", {"text_config": _TEXT, "vision_config": _TOWER}),
    "qwen3_vl": (
        "qwen3_vl",
        {"text_config": _TEXT, "vision_config": _VISION | {"deepstack_visual_indexes": []}},
    ),
    "granite": ("granite", _TEXT | {"logits_scaling": 16.0}),
    "cohere": ("cohere", _TEXT | {"logit_scale": 0.25}),
    "minicpm3": ("minicpm3", _TEXT | _LATENT | {"dim_model_base": 8}),
    "phi3_longrope": ("phi3", _PHI | {"original_max_position_embeddings": 30}),
    "rwkv": ("rwkv", _SMALL),
    "no_cache": ("openai-gpt", _SMALL | {"n_head": 2, "initializer_range": 0.2}),
    "bert_decoder": ("bert", _TEXT | {"is_decoder": True}),
    "bert": ("bert", _TEXT),
    "one_layer": ("llama", _TEXT | {"num_hidden_layers": 1}),
    "opt_projected": ("opt", _TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
}


def _family(model_type, values):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    if "text_config" in values:
        return transformers.AutoModelForImageTextToText.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def _mamba():
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 4, "state_size": 4}
    return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes, initializer_range=0.5))


def make_tokenizer(chat_template=CHAT_TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<start>", "<end>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=chat_template
    )


def save_target(kind, folder):
    torch.manual_seed(0)
    builders = {**TARGETS, **_MORE_TARGETS, "mamba": _mamba}
    (_family(*_FAMILIES[kind]) if kind in _FAMILIES else builders[kind]()).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def counting_rows(count=12):
    return [
        {"question": f"Count {index}", "answer": "one two three " * (1 + index % 3) + "stop"}
        for index in range(count)
    ]


def read_metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def distance(found, expected):
    found, expected = (each.detach().double().cpu() for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


def one_document(anchors, tokens=None):
    return Blocks(anchors, torch.zeros_like(anchors), anchors if tokens is None else tokens)


def fill_blocks(drafter, taps, anchors, tokens, embedding):
    """The plain pass over one document: no packing, no chunks, and dense masks."""
    return drafter(drafter.document_context(taps), one_document(anchors, tokens), embedding)


def decode_block(drafter, taps, anchor_token, embedding):
    """The block after `taps`, by the code that decodes."""
    drafting = DraftRunner(drafter, embedding, use_graphs=False)
    drafting.start(taps)
    return drafting.draft(anchor_token)


def make_drafter(architecture="dflash", own=None, **changes):
    """`own` changes the fields that the architecture adds."""
    config = DrafterConfig(
        **{
            "hidden_size": 32,
            "vocab_size": VOCABULARY,
            "intermediate_size": 48,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "layer_types": (SLIDING, SLIDING, FULL),
            "sliding_window": 6,
            "block_size": 4,
            "mask_token_id": 258,
            "target_layer_ids": (0, 2),
            "num_target_layers": 4,
            "rope_theta": 1000.0,
            "max_position_embeddings": 512,
            **changes,
        }
    )
    config = dataclasses.replace(with_architecture(config, architecture), **own or {})
    # Large, uneven weights, so that a wrong mask or a swapped norm shows in the output.
    noise = torch.Generator().manual_seed(1)
    weights = {
        name: weight + 0.2 * torch.randn(weight.shape, generator=noise)
        for name, weight in initial_weights(config, 0).items()
    }
    return build_drafter(config, weights)
