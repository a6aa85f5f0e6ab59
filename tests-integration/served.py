"""A server on a thread of this process, and a tiny model that has learned to reason and to call tools."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import openai
import torch

from hp_sampling.server import Dispatcher, Listener
from hp_testkit.tiny import tiny_model, tiny_tokenizer
from hp_text_sft import APP
from hp_trainer.inference.serve import serving

TEMPLATE = (
    "{% if tools %}<|im_start|>{% for t in tools %}{{ t.function.name }} {% endfor %}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    '<call>{"f": "{{ c.function.name }}", "a": {{ c.function.arguments | tojson }}}</call>'
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)
NUMBER = {"type": "integer", "minimum": 0, "maximum": 9}
PARAMETERS = {"type": "object", "properties": {"x": NUMBER}, "required": ["x"], "additionalProperties": False}
DOUBLE = {"type": "function", "function": {"name": "double", "parameters": PARAMETERS}}
GREETING, THOUGHT = "Grüß 🙂 <b> dich. END now", "é < 1"


def user(content):
    return [{"role": "user", "content": content}]


def _calling(content, *numbers):
    calls = [{"function": {"name": "double", "arguments": {"x": x}}} for x in numbers]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def save_taught(folder):
    """It knows these conversations by heart."""
    result, answer = {"role": "tool", "content": "8"}, {"role": "assistant", "content": "It is 8."}
    lessons = [
        ([*user("Hi"), {"role": "assistant", "content": GREETING, "reasoning_content": THOUGHT}], None),
        ([*user("4?"), _calling("Wait.", 4), result, answer], [DOUBLE]),
        ([*user("Both"), _calling("", 4, 4)], [DOUBLE]),
    ]
    model, tokenizer = tiny_model("llama", hidden_size=64).train(), tiny_tokenizer(TEMPLATE)
    texts = [tokenizer.apply_chat_template(chat, tools=tools, tokenize=False) for chat, tools in lessons]
    ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.95))
    for _ in range(120):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@dataclass
class Server:
    """While a test holds `stepping`, the engine stands still."""

    port: int
    client: openai.OpenAI
    dispatcher: Dispatcher
    stepping: threading.Lock

    def chat(self, messages, **options):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def send(self, body, path="/v1/chat/completions", method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)
        text = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, text, {"Content-Type": "application/json"} | headers)
        return connection

    def ask(self, *given, **headers):
        response = self.send(*given, **headers).getresponse()
        return response.status, json.loads(response.read())


@contextmanager
def server_of(folder, *settings, key=None, max_queue=8, app=APP, adapters=None):
    listener, done, stepping = Listener("127.0.0.1", 0, key), threading.Event(), threading.Lock()

    def step():
        while not done.wait(1e-4):
            with stepping:
                dispatcher.step(0.01)

    keys = ["training.device=cpu", "generation.cache_gb=0.05", *settings]
    with serving(app, str(folder), keys, listener, max_queue, adapters) as dispatcher:
        (thread := threading.Thread(target=step)).start()
        try:
            options = {"api_key": key or "none", "max_retries": 0, "timeout": 60}
            with openai.OpenAI(base_url=f"{listener.url}/v1", **options) as client:
                yield Server(listener.socket.getsockname()[1], client, dispatcher, stepping)
        finally:
            done.set()
            thread.join()
            dispatcher.close()


def wait_until(holds):
    deadline = time.monotonic() + 10
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)
