"""Loads a target's tokenizer, with the chat template that a multimodal model keeps elsewhere."""

from typing import Any

import transformers

_TEXTS = {"user": "first text", "assistant": "second text"}
# Jinja that turns each message's string into a list of one part, as vLLM does for such templates.
_AS_PARTS = (
    "{%- set as_parts = namespace(messages=[]) -%}{%- for each in messages -%}"
    "{%- set as_parts.messages = as_parts.messages + [dict(each, content=[dict(type='text', "
    "text=each.content)]) if each.content is string else each] -%}{%- endfor -%}"
    "{%- set messages = as_parts.messages -%}"
)


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    # Where mistral-common is installed, it would take over, and it has no chat template.
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        name, trust_remote_code=trust_remote_code, mistral_format=False
    )
    # With no files to read, transformers makes up a tokenizer that drops all text.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    if not tokenizer.chat_template:
        processor, _ = transformers.ProcessorMixin.get_processor_dict(name)
        tokenizer.chat_template = processor.get("chat_template", tokenizer.chat_template)
    # LLaVA's template, for one, reads only lists of parts, and drops a string in silence.
    if isinstance(template := tokenizer.chat_template, str) and (
        not _writes_texts(tokenizer, template) and _writes_texts(tokenizer, _AS_PARTS + template)
    ):
        tokenizer.chat_template = _AS_PARTS + template
    return tokenizer


def _writes_texts(tokenizer: Any, template: str) -> bool:
    messages = [{"role": role, "content": text} for role, text in _TEXTS.items()]
    try:
        written = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    except Exception:  # a template is a program, and fails in all of Python's ways
        return False
    return all(text in written and repr(text) not in written for text in _TEXTS.values())
