"""GGUF exports in a real llama-server and a real Ollama, which `nox -s serving` puts on the PATH."""

import io
import itertools
import json
import os
import random
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hp_models.gguf.vocabulary import SPLITTERS
from hp_testkit import oracle
from hp_testkit.tiny import CHATML, VOCABULARY, save_tiny, tiny_model, tiny_tokenizer
from hp_text_sft import APP
from runs import command, train

pytestmark = pytest.mark.serving
TEXT = "It's 12345 o'CLOCK,  and I'LL pay $1,200.50\n\n\tfor a café in 東京 — camelCase/x?!\r\n  <b>ok</b> "
NEW_TEMPLATE = (
    '{% for m in messages %}<|turn|>"{{ m.role }}" {{ "{{" }}\n{{ m.content }}<|done|>\n{% endfor %}'
    '{% if add_generation_prompt %}<|turn|>"assistant" {{ "{{" }}\n{% endif %}'
)
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def post(url, content=None):
    with urlopen(Request(url, content and json.dumps(content).encode()), timeout=120) as reply:
        return json.load(reply)


@contextmanager
def serving(start, health):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with start(port) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    post(f"http://127.0.0.1:{port}/{health}")
                    break
                time.sleep(0.1)
            assert process.poll() is None, "the server has ended"
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


class Exported(NamedTuple):
    """A GGUF export's folder, and the two commands that `export` printed."""

    folder: Path
    llama_server: str
    ollama: str


def llama_server(export, *options):
    more = shlex.join(["--offline", "--ctx-size", "2048", "--host", "127.0.0.1", *options])
    return serving(
        lambda port: subprocess.Popen(f"exec {export.llama_server} {more} --port {port}", shell=True),
        "health",
    )


@contextmanager
def ollama(export):
    def environment(address):
        folders = {"HOME": str(export.folder), "OLLAMA_MODELS": str(export.folder / "models")}
        return os.environ | folders | {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}

    with serving(
        lambda p: subprocess.Popen(["ollama", "serve"], env=environment(f"127.0.0.1:{p}")), "api/tags"
    ) as url:
        subprocess.run(export.ollama, shell=True, env=environment(url), check=True)
        yield url


def exported(source, to, *words):
    with redirect_stdout(io.StringIO()) as printed:
        assert command("export", source, "--to", to, "--format", "gguf", *words) == 0
    return Exported(to, *printed.getvalue().splitlines()[-2:])


def logprob_gap(model, export):
    """Return the largest difference among the likeliest next tokens' log-probabilities."""
    ids = list(range(40, 90))
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    with llama_server(export, "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off") as url:
        # The server refuses a random byte as an answer, and reports the probabilities before the bias.
        request = {"prompt": ids, "n_predict": 1, "n_probs": 20, "temperature": 0, "logit_bias": [[70, 100]]}
        found = post(f"{url}/completion", request)["completion_probabilities"][0]["top_logprobs"]
    assert len(found) == 20
    return max(abs(one["logprob"] - expected[one["id"]].item()) for one in found)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4} | LLAMA3}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": False}),
        (
            "mistral",
            {
                "sliding_window": None,
                "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3},
            },
        ),
        ("mixtral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("granite", {"residual_multiplier": 0.5}),
        ("gemma3_text", {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 8}),
    ],
)
def test_a_family_gives_transformers_probabilities(family, changes, tmp_path):
    save_tiny(tmp_path / "model", family, **changes)
    assert logprob_gap(tiny_model(family, **changes), exported(tmp_path / "model", tmp_path / "gguf")) < 5e-3


def test_quantized_files_are_smaller_and_near(tmp_path):
    model, sizes = tiny_model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1), []
    save_tiny(tmp_path / "model", "llama")
    for parameter in model.parameters():
        parameter.data *= 0.2 if parameter.ndim > 1 else 1
    model.bfloat16().save_pretrained(tmp_path / "model")
    for words, most in [([], 0.02), (["--quantize", "q8_0"], 0.05), (["--quantize", "q4_k_m"], 0.3)]:
        export = exported(tmp_path / "model", tmp_path / f"gguf{len(sizes)}", *words)
        assert logprob_gap(model.float(), export) < most
        sizes.append((export.folder / "model.gguf").stat().st_size)
    assert sizes[2] < 0.7 * sizes[1] < 0.4 * sizes[0]


def trained_tokenizer(kind):
    special, corpus = ["<s>", "<|im_start|>", "<|im_end|>"], [TEXT * 3, Path(__file__).read_text()]
    if kind in SPLITTERS:
        steps, ignore_merges = SPLITTERS[kind]
        backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
        first = [
            pre_tokenizers.Digits(True) if step == "Digits" else pre_tokenizers.Split(Regex(step), "isolated")
            for step in steps
            if step != "ByteLevel"
        ]
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in steps)
        # Merges that cross every boundary show whether text is split at the right places.
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(
            corpus,
            trainers.BpeTrainer(
                vocab_size=1500, special_tokens=special, initial_alphabet=alphabet, max_token_length=4
            ),
        )
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*first, last]), decoders.ByteLevel()
    else:
        backend = Tokenizer(models.BPE(byte_fallback=True))
        if kind == "gemma":
            backend.normalizer = normalizers.Replace(" ", "▁")
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
        named = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
        backend.train_from_iterator(
            corpus,
            trainers.BpeTrainer(vocab_size=900, special_tokens=named, max_token_length=4, limit_alphabet=60),
        )
        described = json.loads(backend.to_str())
        backend = Tokenizer.from_str(json.dumps(described | {"added_tokens": described["added_tokens"][:3]}))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>")
    tokenizer.add_tokens(["<b>"])
    tokenizer.chat_template = "{{ bos_token }}" * (kind != "qwen2") + CHATML
    return tokenizer


def served_tokens(url, turns):
    """Return the tokens of a chat's prompt, checked against the count that a real request reports."""
    prompt = post(f"{url}/apply-template", {"messages": turns})["prompt"]
    tokens = post(f"{url}/tokenize", {"content": prompt, "add_special": True})["tokens"]
    usage = post(
        f"{url}/v1/chat/completions", {"messages": turns, "max_tokens": 1, "logit_bias": [[2, 100]]}
    )["usage"]
    assert usage["prompt_tokens"] == len(tokens)
    return tokens


@pytest.mark.parametrize("kind", [*SPLITTERS, "always", "first", "gemma"])
def test_a_tokenizer_gives_transformers_tokens(kind, tmp_path):
    tokenizer, turns = trained_tokenizer(kind), [{"role": "user", "content": TEXT}]
    tiny_model("llama", vocab_size=len(tokenizer) + 3).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    with llama_server(exported(tmp_path / "model", tmp_path / "gguf")) as url:
        assert (
            served_tokens(url, turns)
            == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        )


SYSTEM = 'You\'re "Ada" {{ 1 }} {% endif %} \\n \\\n\t🙂 é """ $HOME `x`'
CHAT = [
    {"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Yes"), ("user", "Ok")]
]
OPENS = "{% if add_generation_prompt and CONDITION %}{{ '<think></think>' }}{% endif %}"


def in_ollama(url, chat, **request):
    request |= {"model": "mine", "messages": chat, "stream": False, "options": {"temperature": 0}}
    return post(f"{url}/api/chat", request)


@pytest.mark.parametrize(
    ("template", "variables"),
    [
        (CHATML + OPENS.replace("CONDITION", "enable_thinking is false"), {"enable_thinking": False}),
        (CHATML + OPENS.replace("CONDITION", "not enable_thinking"), {}),
        ("{{ enable_thinking | string if enable_thinking is defined else 'unset' }}" + CHATML, {}),
        ("{{ date_string if date_string is defined else 'long ago' }}" + CHATML, {}),
        (
            "{{ date_string }}{{ mood }}{{ more.sizes[0] }}{{ more.sizes[1] < 0 }}" + CHATML,
            {
                "date_string": "it's today",
                "mood": SYSTEM,
                "more": {"sizes": [3, -1e-9], "other": {"a": None}},
            },
        ),
    ],
    ids=["thinking off", "off unless set", "three states", "no date", "text and numbers"],
)
def test_the_printed_commands_give_the_trained_prompt(template, variables, config, tmp_path):
    model, tokenizer = save_tiny(tmp_path / "model", chat_template=template), tiny_tokenizer(template)
    keys = {"model.name_or_path": model, "data.system": SYSTEM, "model.chat_template_kwargs": variables}
    run = train(config | keys | {"training.train_iters": 1}).output_dir
    export, own = (
        exported(run / "model", tmp_path / "it's my $model"),
        [{"role": "system", "content": "Own."}],
    )

    def expected(chat, **asked):
        chat = chat if chat[0]["role"] == "system" else [{"role": "system", "content": SYSTEM}, *chat]
        return tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False, **variables | asked
        )

    chats, asked = (CHAT[:1], CHAT, own + CHAT), {"enable_thinking": True, "mood": "glad"}
    with llama_server(export) as url:
        for chat in chats:
            assert post(f"{url}/apply-template", {"messages": chat})["prompt"] == expected(chat)
        request = {"messages": CHAT, "chat_template_kwargs": asked}
        assert post(f"{url}/apply-template", request)["prompt"] == expected(CHAT, **asked)
    with ollama(export) as url:
        for chat in chats:
            found = in_ollama(url, chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert found == expected(chat)


def memorized(config, records, folder):
    """Return the export of a tiny model that has learned its records by heart."""
    keys = {"data.source": records, "training.epochs": 200, "optimizer.lr": 3e-3, "optimizer.eps": 1e-8}
    return exported(train(config | keys).output_dir, folder / "gguf")


def test_both_servers_print_the_special_tokens_of_an_answer(config, tmp_path):
    model = save_tiny(tmp_path / "model", vocab_size=VOCABULARY + 2, hidden_size=64)
    tokenizer, answer = tiny_tokenizer(), "<|label|>spam[END]"
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|label|>", "[END]"]})
    tokenizer.save_pretrained(model)
    export = memorized(
        config | {"model.name_or_path": model}, [{"question": "Hi", "answer": answer}], tmp_path
    )
    with llama_server(export) as url:
        reply = post(f"{url}/v1/chat/completions", {"messages": CHAT[:1], "temperature": 0})
        assert reply["choices"][0]["message"]["content"] == answer
    with ollama(export) as url:
        assert in_ollama(url, CHAT[:1])["message"]["content"] == answer


def test_llama_server_returns_the_parsed_call_of_a_model_that_learned_hermes_format(config, models, tmp_path):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": "rain", "description": "Ask.", "parameters": parameters}}
    ]
    call = {"type": "function", "function": {"name": "rain", "arguments": {"city": "Oslo"}}}
    record = {"messages": [*CHAT[:1], {"role": "assistant", "tool_calls": [call]}], "tools": tools}
    config |= {"model.name_or_path": models(hidden_size=64, max_position_embeddings=1024)}
    config |= {"data.tool_format": "hermes", "data.system": "Be brief.", "training.micro_batch_tokens": 1024}
    export, request = memorized(config, [record], tmp_path), {"messages": CHAT[:1], "tools": tools}
    trained = AutoTokenizer.from_pretrained(config["output_dir"] / "model").apply_chat_template(
        CHAT[:1], tools=tools, add_generation_prompt=True, tokenize=False
    )
    with llama_server(export) as url:
        assert post(f"{url}/apply-template", request)["prompt"] == trained and "Be brief." in trained
        (choice,) = post(f"{url}/v1/chat/completions", request | {"temperature": 0})["choices"]
    (found,) = (call["function"] for call in choice["message"]["tool_calls"])
    assert (found["name"], json.loads(found["arguments"])) == ("rain", {"city": "Oslo"})
    assert choice["finish_reason"] == "tool_calls"


def orders(count):
    """The quickstart's orders, each for a name that it never saw."""
    rows = [
        json.loads(line)["messages"]
        for line in (APP.examples["quickstart"].folder / "train.jsonl").read_text().splitlines()
    ]
    names = ["".join(parts) for parts in itertools.product(["Mar", "Tor", "Bel", "Kas"], ["ina", "ek", "on"])]
    chats = []
    for chat, name in zip(random.Random(0).sample(rows, count), itertools.cycle(names)):
        old = json.loads(chat[1]["content"])["name"]
        chats.append([turn | {"content": turn["content"].replace(old, name)} for turn in chat])
    return chats


@pytest.mark.parametrize("changed", [False, True], ids=["quickstart", "new tokens and template"])
def test_servers_give_the_runs_own_answers(changed, tmp_path, capsys):
    torch.set_num_threads(2)
    (tmp_path / "new.jinja").write_text(NEW_TEMPLATE)
    keys = [f"model.chat_template={tmp_path}/new.jinja", 'model.new_tokens=["<|turn|>", "latte"]']
    keys += [
        "model.eos_token=<|done|>",
        'data.system=Write a "ticket".',
        "optimizer.lr=5e-4",
        "training.epochs=2",
    ]
    run, data = tmp_path / "run", oracle.write_chats(tmp_path / "orders.jsonl", orders(100))
    assert command("train", "--example", "quickstart", "--out", run, *keys * changed) == 0

    def answers(*words):
        capsys.readouterr()
        assert command("eval", run, "--data", data, "--no-base", "--json", *words) == 0
        lines = [
            json.loads(line)
            for line in Path(json.loads(capsys.readouterr().out)["answers"]).read_bytes().splitlines()
        ]
        assert sum(line["finish_reason"] == "stop" for line in lines) >= 0.95 * len(lines)
        return [line["answer"] for line in lines]

    own, export, tokenizer = (
        answers(),
        exported(run, tmp_path / "gguf"),
        AutoTokenizer.from_pretrained(run / "model"),
    )
    system, turns = (
        [{"role": "system", "content": 'Write a "ticket".'}] * changed,
        [*orders(2)[0], orders(2)[1][0]],
    )
    with llama_server(export) as url:
        expected = tokenizer.apply_chat_template(system + turns, add_generation_prompt=True)["input_ids"]
        assert served_tokens(url, system + turns) == served_tokens(url, turns) == expected
        equal = sum(map(str.__eq__, answers("--endpoint", url), own))
    with ollama(export) as url:
        for chat in (turns[:1], turns):  # The system prompt comes from the Modelfile.
            prompt = in_ollama(url, chat, _debug_render_only=True)["_debug_info"]
            expected = tokenizer.apply_chat_template(
                system + chat, add_generation_prompt=True, tokenize=False
            )
            assert prompt["rendered_template"] == expected
        reply = in_ollama(url, turns)
        assert (reply["prompt_eval_count"], reply["done_reason"]) == (len(tokenizer.encode(expected)), "stop")
        also_equal = sum(map(str.__eq__, answers("--endpoint", url, "eval.max_records=20"), own))
    with capsys.disabled():
        print(f"\nllama-server gave hp's answer {equal} times in 100, and Ollama {also_equal} times in 20")
    assert equal >= 95 and also_equal >= 18
