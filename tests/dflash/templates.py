"""Small chat templates, each with the habits of one family of models."""

import re

from .tiny import make_tokenizer

_LAST_USER = (
    "{% set ns = namespace(user=0, final=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.user = loop.index %}{% endif %}"
    "{% if m.role == 'assistant' and not m.tool_calls %}{% set ns.final = loop.index %}{% endif %}"
    "{% endfor %}{% if tools %}{{ tools | tojson }}{% endif %}"
)


def _template(answer, other, header):
    return (
        _LAST_USER + "{% for m in messages %}{% set f = m.tool_calls[0].function if m.tool_calls %}"
        "{% if m.role == 'assistant' %}" + answer + "{% else %}" + other + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + header + "{% endif %}"
    )


# Writes the date, refuses its own channels in a message, and hides reasoning once it is done with.
HARMONY = "{{ strftime_now('%Y') }}" + _template(
    "{% if '<|channel|>' in m.content or (f and m.content and m.thinking) %}"
    "{{ raise_exception('parse it') }}{% endif %}"
    "{% set is_last = loop.last and not add_generation_prompt %}"
    "{% if m.thinking and (is_last or loop.index > ns.final) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if f %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}<|start|>assistant<|channel|>final<|message|>"
    "{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}{% endif %}",
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
    "<|start|>assistant",
)
# Strips thoughts, puts calls before the text and results inside the turn, and is terse by default.
GEMMA = "{{ '<|think|>' if enable_thinking }}" + _template(
    "{{ '<|turn>model\n' if loop.previtem.role != 'tool' }}"
    "{% if f and m.reasoning_content and loop.index > ns.user %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% if f %}<|tool_call>call:{{ f.name }}<tool_call|>{% endif %}"
    "{{ m.content.split('<channel|>')[-1] | trim }}{{ '<|tool_response>' if f else '<turn|>\n' }}",
    "{% if m.role == 'tool' %}{{ m.content }}<tool_response|>"
    "{% else %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{% endif %}",
    "{% if messages[-1].role != 'tool' %}<|turn>model\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}",
)
# Keeps the thoughts since the user last wrote, and gives the last answer one, even if empty.
QWEN = _template(
    "<start>a\n{% set parts = m.content.split('</think>') %}"
    "{% set why = m.reasoning_content or (parts[0][7:] if parts[1:] else '') %}"
    "{% if loop.index > ns.user %}<think>\n{{ why | trim }}\n</think>\n\n{% endif %}"
    "{{ parts[-1].lstrip() }}{{ f | tojson if f }}<end>\n",
    "<start>{{ m.role }}\n{{ m.content }}<end>\n",
    "<start>a\n{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
)
# Trims every message.
LLAMA = _template(
    "<start>a\n\n{{ f | tojson if f else m.content | trim }}<end>",
    "<start>{{ m.role }}\n\n{{ m.content | trim }}<end>",
    "<start>a\n\n",
)
# Moves the system prompt to the last message, checks ids, and takes thoughts only as [THINK] text.
MISTRAL = "{# [THINK] #}" + _template(
    "{% if f and m.tool_calls[0].id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "{{ '[CALLS]' + f | tojson if f else m.content }}<end>",
    "{% if m.role != 'system' %}[INST]"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]{% endif %}",
    "",
)
# Opens the thought in the prompt, drops it from every turn, and takes arguments only as text.
DEEPSEEK = _template(
    "<|Assistant|></think>{{ m.content.split('</think>')[-1] }}"
    "{{ '<|call|>' + f.name + f.arguments if f }}<end>",
    "<|User|>{{ m.content }}",
    "<|Assistant|><think>",
)
FAMILIES = {
    "harmony": HARMONY,
    "gemma": GEMMA,
    "qwen": QWEN,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "deepseek": DEEPSEEK,
}


def tokenizer_for(template):
    """A byte-level tokenizer, in which the template's tags with a bar are special tokens."""
    tokenizer = make_tokenizer(template)
    tags = re.findall(r"<\|\w+\|?>|<\w+\|>", template or "")
    tokenizer.add_tokens(sorted(set(tags)), special_tokens=True)
    return tokenizer
