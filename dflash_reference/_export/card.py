"""The model card. The target's name is the user's text, so it appears in code blocks only."""

import json
import re
import shlex

from .._model.config import SLIDING, DrafterConfig

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_PROMPT = "How many primes are below 100?"

_PROOF = {
    "dflash": (
        "Small drafters in this format were loaded by z-lab's `dflash` 0.1.0 on a CPU, and gave "
        "the trainer's logits. Keys, tensor names and commands were checked against the source of "
        "vLLM 0.35.0 and SGLang 1.0.1. Neither of those was run, nor was the `dflash` command."
    ),
    "speculators": (
        "Small drafters in this format were loaded by speculators 0.9.0 on a CPU, and gave the "
        "trainer's logits. Past a sliding window's edge, speculators' own training pass sees a few "
        "more tokens than serving does. Keys, tensor names and the command were checked against "
        "the source of vLLM 0.35.0, which was not run."
    ),
    "transformers": (
        "Small drafters in this format were run by `generate` in transformers 5.17 and 5.27, on a "
        "CPU with SDPA, and gave the trainer's logits and drafts. 5.17 refuses hybrid targets."
    ),
}


def model_card(format: str, config: DrafterConfig, target: str, thinking: bool | None) -> str:
    header = ["tags: [dflash, speculative-decoding]"]
    if _HUB_NAME.fullmatch(target):
        header.append(f"base_model: {json.dumps(target)}")
    parts = [
        "\n".join(["---", *header, "---"]),
        "# DFlash drafter",
        f"A drafter for speculative decoding, in the `{format}` format. It guesses "
        f"{config.block_size - 1} tokens in one pass, and this target verifies them:",
        _code("text", target),
        _shape(config),
        "## Serving",
        "Run a command in this folder, or put the folder's path or hub name in the place of `.`.",
    ]
    if thinking is not None:
        parts.append(
            f"It was trained with the chat template's `enable_thinking` set to `{thinking}`. "
            "Fewer drafts are accepted in the other mode."
        )
    for reader, command in _commands(format, config, target, thinking).items():
        parts += [f"### {reader}", command]
    parts += [
        "## What was checked",
        _PROOF[format],
        "That was a test of the format, not of these weights. A weak drafter costs speed and "
        "raises no error, so measure the acceptance length on your own prompts.",
    ]
    return "\n\n".join(parts) + "\n"


def _shape(config: DrafterConfig) -> str:
    layers = str(len(config.layer_types))
    if sliding := config.layer_types.count(SLIDING):
        layers += f", {sliding} of them with a window of {config.sliding_window} tokens"
    rope = dict(config.rope_scaling).get("rope_type", "plain")
    rows = {
        "Layers": layers,
        "Block size, with the anchor": config.block_size,
        "Reads the output of the target's layers, from 0": list(config.target_layer_ids),
        "Mask token": config.mask_token_id,
        "RoPE": f"{rope}, theta {config.rope_theta:.10g}",
    }
    return "\n".join(
        ["| Setting | Value |", "|---|---|", *(f"| {name} | {rows[name]} |" for name in rows)]
    )


def _commands(
    format: str, config: DrafterConfig, target: str, thinking: bool | None
) -> dict[str, str]:
    if format == "transformers":
        return {"transformers": _code("python", _transformers_script(target, thinking))}
    # vLLM counts a block's drafts, and SGLang counts its anchor too.
    speculation = {
        "method": "dflash",
        "model": ".",
        "num_speculative_tokens": config.block_size - 1,
    }
    commands = {"vLLM": ["vllm", "serve", target, "--speculative-config", json.dumps(speculation)]}
    if format == "dflash":
        commands["SGLang"] = [
            *("python", "-m", "sglang.launch_server", "--model-path", target),
            *("--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", "."),
            *("--speculative-num-draft-tokens", str(config.block_size)),
        ]
        commands["z-lab's dflash"] = [
            *("dflash", "generate", "transformers", "--model", target, "--draft", "."),
            *([] if thinking is None else ["--reasoning", "on" if thinking else "off"]),
            _PROMPT,
        ]
    return {reader: _code("sh", shlex.join(words)) for reader, words in commands.items()}


def _transformers_script(target: str, thinking: bool | None) -> str:
    mode = "" if thinking is None else f", enable_thinking={thinking}"
    return f"""\
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

name = {target!r}
tokenizer = AutoTokenizer.from_pretrained(name)
target = AutoModelForCausalLM.from_pretrained(name)
drafter = AutoModel.from_pretrained(".", dtype=target.dtype)
inputs = tokenizer.apply_chat_template(
    [{{"role": "user", "content": "{_PROMPT}"}}],
    add_generation_prompt=True, return_tensors="pt"{mode},
)
output = target.generate(
    **inputs, assistant_model=drafter, speculation_type="dflash", max_new_tokens=64
)
print(tokenizer.decode(output[0]))"""


def _code(language: str, text: str) -> str:
    """With a fence that nothing in `text` can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
