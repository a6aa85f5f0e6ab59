"""Chat templates in the styles of well-known families, and three kinds of tokenizer to use them with."""

import copy
import functools

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

# « and » stand where generation markers may go.
_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
    "{% endfor %}"
)
_TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}\n{{ '' }}"
        "{% if m.role == 'assistant' %}«{{ m.content }}<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ '' }}"
        "{% if m.role == 'assistant' %}«{{ m.content | trim }}<|eot_id|>»"
        "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
    # It has no generation prompt, and the system message moves to the latest question.
    "mistral": (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list | length %}"
        "{% set seen = namespace(users=0) %}{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set seen.users = seen.users + 1 %}[INST] "
        "{% if seen.users == asked and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}«{{ ' ' + m.content | trim }}</s>»{% endif %}"
        "{% endfor %}"
    ),
    # The system message joins the first question, and a turn does not end with the tokenizer's end token.
    "gemma": (
        "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{{ bos_token }}{% for m in messages[1 if system else 0:] %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}"
        "{% elif m.role == 'user' %}<start_of_turn>user\n{{ system if loop.first }}{{ m.content | trim }}"
        "<end_of_turn>{% else %}<start_of_turn>model\n«{{ m.content | trim }}<end_of_turn>»{% endif %}"
        "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    # Reasoning stays only after the latest question, and the last turn always gets a thinking block.
    "qwen3": (
        "{% set latest = namespace(at=0) %}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set latest.at = loop.index0 %}{% endif %}{% endfor %}"
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% set inline = '</think>' in m.content %}"
        "{% set thought = m.content.split('</think>')[0].split('<think>')[-1].strip('\n') if inline "
        "else m.reasoning_content or '' %}"
        "«{% if loop.index0 > latest.at and (thought or loop.last) %}"
        "<think>\n{{ thought }}\n</think>\n\n{% endif %}"
        "{{ m.content.split('</think>')[-1].lstrip('\n') if inline else m.content }}" + _CALLS + "<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
    ),
}
STYLES = list(_TEMPLATES)
ENDS = {
    "chatml": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "mistral": "</s>",
    "gemma": "<end_of_turn>",
    "qwen3": "<|im_end|>",
}
SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>", "<|user|>", "<|assistant|>"),
]
KINDS = ["bytes", "merging", "metaspace"]
WORDS = ["the", "cat", "sat", "on", "a", "mat", "user", "assistant", "model", "system"]


def template(style, *, markers=False):
    opening, closing = ("{% generation %}", "{% endgeneration %}") if markers else ("{{ '' }}", "{{ '' }}")
    return _TEMPLATES[style].replace("«", opening).replace("»", closing)


def tokenizer_with(chat_template, kind="bytes"):
    return PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_backend(kind)),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=chat_template,
    )


@functools.cache
def styled(style, kind="bytes", markers=False):
    """Shared between tests, which must not change it."""
    return tokenizer_with(template(style, markers=markers), kind)


@functools.cache
def _backend(kind):
    corpus = [f"{a} {b}\n\n\n{b}  {a}.\n\n" for a in WORDS for b in WORDS]
    if kind == "metaspace":
        backend = Tokenizer(models.BPE(byte_fallback=True))
        lines = pre_tokenizers.Split("\n", "contiguous")
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), lines])
        trainer = trainers.BpeTrainer(
            special_tokens=[f"<0x{b:02X}>" for b in range(256)], show_progress=False
        )
        backend.train_from_iterator(corpus, trainer)
        # Anew around the model, so that the byte pieces are not special tokens.
        trained, backend = backend, Tokenizer(backend.model)
        backend.normalizer, backend.pre_tokenizer = trained.normalizer, trained.pre_tokenizer
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        backend.add_special_tokens(SPECIAL)
        first = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=first)
        return backend
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(corpus if kind == "merging" else [], trainer)
    backend.post_processor = processors.ByteLevel(trim_offsets=kind == "merging")
    backend.add_special_tokens(SPECIAL)
    return backend
