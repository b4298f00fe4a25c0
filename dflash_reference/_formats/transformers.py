"""The format of transformers' assistant model, for its `generate`."""

from typing import Any

from .config_keys import blocks_keys, layers_keys
from .format import EXAMPLE_PROMPT, TRAIN_ANEW, Export, Format, Snippet, inexpressible


def _config(export: Export) -> dict[str, Any]:
    config, dtype, target = export.config, export.dtype, export.target_info
    assert target
    if config.architecture != "dflash":
        reason, remedy = f"it has no class for {config.architecture}", "Keep --format dflash"
        raise inexpressible("transformers", reason, remedy)
    if extras := [*config.scales, *["attention_bias"] * config.attention_bias]:
        raise inexpressible("transformers", f"it has no {extras[0]}", TRAIN_ANEW)
    if any(config.causal_layers):
        reason = "its layers are never causal within a block, and this drafter has some that are"
        raise inexpressible("transformers", reason, TRAIN_ANEW)
    if hasattr(target.skeleton().get_input_embeddings(), "embed_scale"):
        reason = "it would scale the target's embedding, which the drafter learned unscaled"
        raise inexpressible("transformers", reason)
    window = config.used_window
    return {
        "architectures": ["MuseGlimmerAssistantModel"],
        "model_type": "muse_glimmer_assistant",
        **layers_keys(config, dtype),
        # A bidirectional window does not count the slot itself there. It cannot be null.
        "sliding_window": window - 1 if window else config.max_position_embeddings,
        **blocks_keys(config),
        # The defaults are tokens of the model that this class was made for.
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _snippets(export: Export) -> dict[str, Snippet]:
    mode = "" if export.thinking is None else f", enable_thinking={export.thinking}"
    script = f"""\
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

name = {export.served_target!r}
tokenizer = AutoTokenizer.from_pretrained(name)
target = AutoModelForCausalLM.from_pretrained(name)
drafter = AutoModel.from_pretrained(".", dtype=target.dtype)
inputs = tokenizer.apply_chat_template(
    [{{"role": "user", "content": "{EXAMPLE_PROMPT}"}}],
    add_generation_prompt=True, return_tensors="pt"{mode},
)
output = target.generate(
    **inputs, assistant_model=drafter, speculation_type="dflash", max_new_tokens=64
)
print(tokenizer.decode(output[0]))"""
    return {"transformers": Snippet("python", script)}


TRANSFORMERS_FORMAT = Format(
    name="transformers",
    readers="its generate",
    config=_config,
    snippets=_snippets,
    tensor_names={
        "fc.weight": "encoder.fc.weight",
        "hidden_norm.weight": "encoder.output_norm_enc.weight",
    },
)
