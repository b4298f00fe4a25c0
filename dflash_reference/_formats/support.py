"""The target architectures that each engine serves with a DFlash drafter, at `VERSIONS`.

To renew a column, look for the hook that hands over the hidden states: `SupportsEagle3` in vLLM,
`set_dflash_layers_to_capture` in SGLang, and `t_layer_inp` in llama.cpp's src/models. z-lab's
package runs on transformers: compare its output with plain greedy decoding on a tiny random model.
"""

from typing import NamedTuple

VERSIONS = {"vLLM": "0.36.0", "SGLang": "1.0.1", "z-lab's dflash": "0.1.0", "llama.cpp": "f5e6915"}
ENGINES = VLLM, SGLANG, Z_LAB, LLAMA_CPP = tuple(VERSIONS)


class Verdict(NamedTuple):
    can_serve: bool | None  # None: not known
    reason: str = ""

    def __str__(self) -> str:
        word = {True: "yes", False: "no", None: "unknown"}[self.can_serve]
        return f"{word}, as {self.reason}" if self.reason else word


YES = Verdict(True)
UNKNOWN = Verdict(None, "the target's architecture was not checked")
NO_TAPS = Verdict(False, "this architecture hands no hidden states to a drafter there")
NO_BIAS = Verdict(False, "it drafts without the bias of the target's head")
NO_SDPA = Verdict(False, "it loads targets with SDPA, which this architecture lacks")
RECURRENT = Verdict(False, "it cannot take rejected drafts out of the target's recurrent state")

# In the order of `ENGINES`.
SUPPORT = {
    "AfmoeForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "ApertusForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "ArceeForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "BambaForCausalLM": (UNKNOWN, NO_TAPS, RECURRENT, YES),
    "BloomForCausalLM": (NO_TAPS, NO_TAPS, NO_SDPA, NO_TAPS),
    "CohereForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "Cohere2ForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "Cohere2MoeForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "DeepseekV2ForCausalLM": (YES, YES, YES, NO_TAPS),
    "DeepseekV3ForCausalLM": (YES, YES, YES, NO_TAPS),
    "DeepseekV32ForCausalLM": (YES, YES, YES, NO_TAPS),
    "DeepseekV4ForCausalLM": (YES, NO_TAPS, NO_SDPA, YES),
    "Ernie4_5_MoeForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "Exaone4ForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "FalconForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "FalconH1ForCausalLM": (NO_TAPS, NO_TAPS, RECURRENT, NO_TAPS),
    "FalconMambaForCausalLM": (UNKNOWN, NO_TAPS, RECURRENT, NO_TAPS),
    "GPT2LMHeadModel": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "GPTNeoXForCausalLM": (UNKNOWN, NO_TAPS, YES, NO_TAPS),
    "GemmaForCausalLM": (UNKNOWN, NO_TAPS, YES, NO_TAPS),
    "Gemma2ForCausalLM": (NO_TAPS, NO_TAPS, NO_SDPA, NO_TAPS),
    "Gemma3ForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "Gemma3ForConditionalGeneration": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "Gemma3nForConditionalGeneration": (NO_TAPS, NO_TAPS, UNKNOWN, NO_TAPS),
    "Gemma4ForCausalLM": (YES, YES, YES, YES),
    "Gemma4ForConditionalGeneration": (YES, YES, YES, YES),
    "Gemma4UnifiedForConditionalGeneration": (YES, YES, UNKNOWN, YES),
    "Glm4ForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "Glm4MoeForCausalLM": (NO_TAPS, NO_TAPS, YES, NO_TAPS),
    "Glm4MoeLiteForCausalLM": (NO_TAPS, YES, YES, NO_TAPS),
    "Glm5NextForConditionalGeneration": (YES, YES, RECURRENT, NO_TAPS),
    "GlmMoeDsaForCausalLM": (YES, YES, YES, NO_TAPS),
    "GptOssForCausalLM": (YES, YES, NO_SDPA, YES),
    "GraniteForCausalLM": (YES, NO_TAPS, YES, YES),
    "GraniteMoeForCausalLM": (YES, NO_TAPS, YES, YES),
    "GraniteMoeHybridForCausalLM": (NO_TAPS, NO_TAPS, RECURRENT, YES),
    "GraniteMoeSharedForCausalLM": (YES, NO_TAPS, YES, YES),
    "HunYuanDenseV1ForCausalLM": (YES, NO_TAPS, YES, YES),
    "HunYuanMoEV1ForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "KimiLinearForCausalLM": (YES, NO_TAPS, RECURRENT, NO_TAPS),
    "LagunaForCausalLM": (YES, YES, YES, NO_TAPS),
    "Lfm2ForCausalLM": (NO_TAPS, YES, YES, YES),
    "Lfm2MoeForCausalLM": (NO_TAPS, YES, UNKNOWN, YES),
    "Lfm3ForCausalLM": (YES, NO_TAPS, YES, YES),
    "LlamaForCausalLM": (YES, YES, YES, YES),
    "Llama4ForCausalLM": (YES, YES, YES, NO_TAPS),
    "Llama4ForConditionalGeneration": (YES, NO_TAPS, YES, NO_TAPS),
    "MambaForCausalLM": (UNKNOWN, NO_TAPS, RECURRENT, NO_TAPS),
    "Mamba2ForCausalLM": (NO_TAPS, NO_TAPS, RECURRENT, NO_TAPS),
    "MiMoV2FlashForCausalLM": (YES, YES, NO_SDPA, YES),
    "MiniMaxM2ForCausalLM": (YES, NO_TAPS, YES, YES),
    "MiniMaxM3SparseForConditionalGeneration": (YES, YES, YES, YES),
    "Ministral3ForCausalLM": (YES, YES, YES, NO_TAPS),
    "MistralForCausalLM": (YES, YES, YES, YES),
    "Mistral3ForConditionalGeneration": (YES, NO_TAPS, YES, NO_TAPS),
    "MixtralForCausalLM": (NO_TAPS, NO_TAPS, YES, YES),
    "MuseGlimmerForConditionalGeneration": (YES, YES, UNKNOWN, YES),
    "NemotronHForCausalLM": (YES, YES, RECURRENT, YES),
    "OPTForCausalLM": (NO_TAPS, NO_TAPS, YES, UNKNOWN),
    "Olmo2ForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "Olmo3ForCausalLM": (YES, UNKNOWN, YES, NO_TAPS),
    "OlmoeForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "PhiForCausalLM": (NO_BIAS, NO_TAPS, YES, NO_TAPS),
    "Phi3ForCausalLM": (YES, YES, YES, NO_TAPS),
    "Qwen2ForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "Qwen2MoeForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "Qwen2VLForConditionalGeneration": (NO_TAPS, NO_TAPS, UNKNOWN, NO_TAPS),
    "Qwen2_5_VLForConditionalGeneration": (YES, NO_TAPS, UNKNOWN, NO_TAPS),
    "Qwen3ForCausalLM": (YES, YES, YES, YES),
    "Qwen3MoeForCausalLM": (YES, YES, YES, YES),
    "Qwen3NextForCausalLM": (YES, YES, RECURRENT, YES),
    "Qwen3VLForConditionalGeneration": (YES, YES, UNKNOWN, YES),
    "Qwen3VLMoeForConditionalGeneration": (YES, YES, UNKNOWN, NO_TAPS),
    "Qwen3_5ForCausalLM": (YES, YES, RECURRENT, YES),
    "Qwen3_5ForConditionalGeneration": (YES, YES, RECURRENT, YES),
    "Qwen3_5MoeForCausalLM": (YES, YES, RECURRENT, YES),
    "Qwen3_5MoeForConditionalGeneration": (YES, YES, RECURRENT, YES),
    "Qwen4ExpForConditionalGeneration": (YES, YES, RECURRENT, YES),
    "SeedOssForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "SmolLM3ForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "StableLmForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
    "Starcoder2ForCausalLM": (YES, NO_TAPS, YES, NO_TAPS),
}
