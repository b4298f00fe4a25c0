"""The format of z-lab's `dflash` package, which training writes and the loader reads."""

from typing import Any

from .config_keys import blocks_keys, qwen3_keys
from .format import EXAMPLE_PROMPT, Export, Format, Snippet, shell, vllm_snippet

FORMAT_VERSION = 1


def _config(export: Export) -> dict[str, Any]:
    config, dtype = export.config, export.dtype
    return {
        "architectures": [export.class_name],
        **qwen3_keys(config, dtype),
        **({} if config.is_causal is None else {"is_causal": config.is_causal}),
        "num_target_layers": config.num_target_layers,
        "block_size": config.block_size,  # older readers look only here
        "dflash_config": blocks_keys(config),
        "dflash_reference": {
            "format_version": FORMAT_VERSION,
            "target": export.target,
            "thinking": export.thinking,
        },
    }


def _snippets(export: Export) -> dict[str, Snippet]:
    target, thinking = export.target, export.thinking
    return {
        "vLLM": vllm_snippet(export),
        "SGLang": shell(
            *("python", "-m", "sglang.launch_server", "--model-path", target),
            *("--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", "."),
            *("--speculative-num-draft-tokens", str(export.config.block_size)),  # with the anchor
        ),
        "z-lab's dflash": shell(
            *("dflash", "generate", "transformers", "--model", target, "--draft", "."),
            *([] if thinking is None else ["--reasoning", "on" if thinking else "off"]),
            EXAMPLE_PROMPT,
        ),
    }


DFLASH_FORMAT = Format(
    name="dflash", readers="vLLM, SGLang and z-lab's package", config=_config, snippets=_snippets
)
