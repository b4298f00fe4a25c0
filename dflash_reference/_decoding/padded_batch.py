"""transformers' `generate` on a left-padded batch, with every token chosen by the caller."""

from collections.abc import Callable, Collection, Sequence

import torch
import transformers
from torch import Tensor

from .._target.model import Target

Choose = Callable[[Tensor], Tensor]  # from logits, [rows, vocabulary], to a token for each row


def generate_padded(
    target: Target,
    prompts: Sequence[Sequence[int]],
    choose: Choose,
    max_new_tokens: int,
    stop_tokens: Collection[int],
) -> list[list[int]]:
    """Return each row's new tokens. After its stop token comes padding."""

    def only_the_chosen(_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter_(1, choose(scores)[:, None], 1.0)

    model, width, pad = target.model, max(map(len, prompts)), min(target.stop_tokens, default=0)
    ids = [[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    # `generate` takes all that it is not given from the model: penalties, beams, banned tokens.
    own_config, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        output = model.generate(
            input_ids=torch.tensor(ids, device=target.device),
            attention_mask=torch.tensor(mask, device=target.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            use_cache=True,
            logits_processor=transformers.LogitsProcessorList([only_the_chosen]),
            eos_token_id=sorted(stop_tokens) or None,
            pad_token_id=pad,
        )
    finally:
        model.generation_config = own_config
    rows: list[list[int]] = output[:, width:].tolist()
    return rows
