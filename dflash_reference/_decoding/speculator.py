"""Greedy decoding, with the drafter and without."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from .._config import DType
from .._data.rows import Conversation
from .._devices import make_current, resolve_device, resolve_dtype
from .._errors import InputError
from .._export import load_drafter
from .._model.drafter import Drafter
from .._model.layers import KeysValues
from .._target import Target, TargetInfo
from .session import TargetSession, check_block_verification, decode_plainly


class Speculator:
    def __init__(self, target: Target, drafter: Drafter) -> None:
        self._target, self._drafter = target, drafter.requires_grad_(False)
        self._ends, self._stop_tokens = target.ends, target.stop_tokens

    def speculate(self, prompt: list[int], max_new_tokens: int) -> Iterator[list[int]]:
        """Yield the token that the prefill gives, and then the tokens of each verification pass."""
        session = TargetSession(self._target, self._drafter.config.target_layer_ids)
        first, taps = session.extend(prompt)
        tokens, remaining = [first], max_new_tokens
        cache: list[KeysValues] = []
        while True:
            stops = [at for at, token in enumerate(tokens) if token in self._stop_tokens]
            yield tokens[: stops[0] + 1] if stops else tokens
            remaining -= len(tokens)
            if stops or not remaining:
                return
            cache = self._drafter.extend_cache(cache, taps.to(self._ends.head.dtype))
            drafts = self._propose(cache, tokens[-1])[: remaining - 1]
            tokens, taps = session.verify(tokens[-1], drafts.tolist())

    def _propose(self, cache: list[KeysValues], anchor: int) -> Tensor:
        hidden = self._drafter.draft(cache, anchor, self._ends.embedding)
        return self._ends.greedy_tokens(hidden[1:])

    def decode_plainly(self, prompt: list[int], max_new_tokens: int) -> list[int]:
        return decode_plainly(self._target, prompt, max_new_tokens)

    def stream_text(self, prompt: list[int], max_new_tokens: int) -> Iterator[str]:
        ids: list[int] = []
        text, sent = "", 0
        for tokens in self.speculate(prompt, max_new_tokens):
            ids += tokens
            text = self._target.info.tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            # A character may be split over tokens: hold its first bytes back.
            whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
            if len(whole) > sent:
                yield whole[sent:]
                sent = len(whole)
        if len(text) > sent:
            yield text[sent:]


def load_speculator(
    folder: str | Path,
    target_name: str | Path | None,
    device_name: str | None,
    dtype_name: DType | None,
    conversations: Iterable[Conversation],
    max_new_tokens: int,
    trust_remote_code: bool = False,
    thinking: bool | None = None,
) -> tuple[Speculator, list[list[int]]]:
    """Load both models and tokenize the prompts. The target's weights come last."""
    device = resolve_device(device_name)
    dtype = resolve_dtype(dtype_name, device)
    drafter, remembered, trained_thinking = load_drafter(folder)
    if not (name := target_name or remembered):
        raise InputError(f"the drafter in {folder} does not record its target: give --target")
    info = TargetInfo(name, trust_remote_code, trained_thinking if thinking is None else thinking)
    shape = drafter.config
    wanted = shape.hidden_size, shape.vocab_size, shape.num_target_layers
    found = info.config.hidden_size, info.config.vocab_size, info.config.num_hidden_layers
    if wanted != found:
        raise InputError(
            f"the drafter needs width, vocabulary and depth {wanted}; {name} has {found}"
        )
    prompts = [info.prompt_ids(conversation, max_new_tokens) for conversation in conversations]
    make_current(device)
    info.check_kernels([device], allow_slow=True)
    target = info.load(device, dtype)
    check_block_verification(target)
    return Speculator(target, drafter.to(device, dtype)), prompts
