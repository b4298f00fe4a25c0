"""`generate`: answer a prompt by speculative decoding."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from typing import Any

from .._data.rows import Conversation
from .._settings.decoding import SpeculationSettings
from .._settings.fields import setting
from .flags import command, flags_of, takes


@dataclass(frozen=True)
class GenerateConfig(SpeculationSettings):
    prompt: str = setting(MISSING, "the user's message", positional=True)


@takes(GenerateConfig)
def generate(config: GenerateConfig) -> Iterator[str]:
    """Answer `prompt` by speculative decoding, yielding the text as it is verified.

    It is greedy unless `temperature` is above 0. `target` and `thinking` replace those that the
    drafter remembers.
    """
    conversation = Conversation.of_prompt(config.prompt)

    from .._decoding.speculator import load_speculators

    (speculator,), (ids,) = load_speculators(config, [conversation])
    return speculator.stream_text(ids, config.max_new_tokens)


@command("generate", "answer a prompt by speculative decoding", flags_of(GenerateConfig))
def main(**flags: Any) -> None:
    for text in generate(**flags):
        print(text, end="", flush=True)
    print()
