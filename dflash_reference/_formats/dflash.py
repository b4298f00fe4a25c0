"""The format of z-lab's `dflash` package, which training writes and the loader reads."""

import dataclasses
import os
from typing import Any

from .config_keys import blocks_keys, qwen3_keys
from .format import EXAMPLE_PROMPT, Export, Format, Snippet, serving_method, shell, vllm_snippet
from .support import LLAMA_CPP, SGLANG, VLLM, Z_LAB

FORMAT_VERSION = 1


def _config(export: Export) -> dict[str, Any]:
    config, dtype = export.config, export.dtype
    return {
        "architectures": [export.class_name],
        **qwen3_keys(config, dtype),
        **({} if config.is_causal is None else {"is_causal": config.is_causal}),
        # Even if it is 1: without this, llama.cpp scales the rows of Gemma targets.
        "input_embedding_scale": float(config.input_embedding_scale),
        "num_target_layers": config.num_target_layers,
        "block_size": config.block_size,  # older readers look only here
        **(blocks_keys(config) if config.architecture == "dspark" else {}),  # where vLLM looks
        "dflash_config": blocks_keys(config),
        "dflash_reference": {
            "format_version": FORMAT_VERSION,
            "target": export.target,
            "thinking": export.thinking,
            "history": dataclasses.asdict(export.history),
        },
    }


def _snippets(export: Export) -> dict[str, Snippet]:
    target, thinking = export.served_target, export.thinking
    sglang = [
        *("python", "-m", "sglang.launch_server", "--model-path", target),
        *("--speculative-algorithm", serving_method(export).upper()),
        *("--speculative-draft-model-path", "."),
        *("--speculative-num-draft-tokens", str(export.config.draft_count + 1)),  # with the anchor
    ]
    z_lab = [
        *("dflash", "generate", "transformers", "--model", target, "--draft", "."),
        *([] if thinking is None else ["--reasoning", "on" if thinking else "off"]),
        EXAMPLE_PROMPT,
    ]
    return {
        VLLM: vllm_snippet(export),
        SGLANG: shell(sglang),
        Z_LAB: shell(z_lab),
        LLAMA_CPP: _llama_cpp_snippet(export),
    }


def _llama_cpp_snippet(export: Export) -> Snippet:
    target, drafts = export.served_target, export.config.draft_count
    folder = target if os.path.isabs(target) else "target"  # the converter reads no hub names
    convert = "python", "/path/to/llama.cpp/convert_hf_to_gguf.py"
    return shell(
        *([] if folder == target else [["hf", "download", target, "--local-dir", folder]]),
        [*convert, folder, "--outfile", "target.gguf"],
        [*convert, ".", "--target-model-dir", folder, "--outfile", "drafter.gguf"],
        [
            *("llama-server", "-m", "target.gguf", "-md", "drafter.gguf"),
            *("--spec-type", f"draft-{export.config.architecture}"),
            *("--spec-draft-n-max", str(drafts)),
        ],
    )


DFLASH_FORMAT = Format(
    name="dflash",
    readers="vLLM, SGLang, llama.cpp and z-lab's package",
    config=_config,
    snippets=_snippets,
)
