"""`palmette serve` on loopback, with the real openai client and with clients that misbehave."""

import http.client
import json
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import openai
import palmette
import pytest
from devices import DEVICE
from support import edit_json, random_model, refusal, result, run, save, write_lines

TEMPLATE = (
    "{{ 'T' if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function|tojson }}</tool_call>{% endfor %}<s>{% endfor %}"
    "{{ 'assistant:' * add_generation_prompt }}"
)
HELLO = [{"role": "user", "content": "The pear trains a wall. " * 12}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """It has no token at which a plain completion would end."""
    model = random_model("llama", max_position_embeddings=100_000, eos_token_id=None)
    edit_json(
        save(model, folder := tmp_path_factory.mktemp("served")) / "tokenizer_config.json", chat_template=TEMPLATE
    )
    return folder


class Server:
    def __init__(self, process, key):
        self.process = process
        while not (found := re.search(r"serving at http://127\.0\.0\.1:(\d+)/v1", line := process.stderr.readline())):
            assert line
        self.port = int(found[1])
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0, timeout=60)

    def connection(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def post(self, body, connection=None, **headers):
        connection = connection or self.connection()
        text = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", "/v1/completions", text, {"Content-Type": "application/json", **headers})
        return connection.getresponse()

    def status_of(self, body, **headers):
        with self.post(body, **headers) as reply:
            return reply.status

    def resident_bytes(self):
        return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1])


@contextmanager
def serving(folder, *flags, key="none"):
    words = ["palmette", "serve", folder, "--port", 0, "--threads", 1, *flags]
    with subprocess.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process, key)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(source):
    with serving(source, "--name", "pear", "--max-body", 0.1, "--context", 600) as running:
        yield running


def test_answers_are_those_of_generate_whole_or_streamed(server, source, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(HELLO))
    expected = result("generate", source, "--messages", tmp_path / "m.json", "--tokens", 20)["completions"][0]
    asked = {"model": "pear", "messages": HELLO, "max_tokens": 20, "top_p": 1}
    assert [model.id for model in server.client.models.list()] == ["pear"]
    whole = server.client.chat.completions.create(**asked)
    assert whole.choices[0].message.content == expected["text"] and whole.usage.completion_tokens == len(
        expected["ids"]
    )
    *parts, last = server.client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(part.choices[0].delta.content or "" for part in parts) == expected["text"]
    assert parts[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert 0 < last.usage.prompt_tokens_details.cached_tokens <= last.usage.prompt_tokens == whole.usage.prompt_tokens


def test_a_device_serves_and_chats_as_the_cpu_does(server, source):
    def answers(running):
        ask = partial(running.client.chat.completions.create, model="pear", messages=HELLO, temperature=0)
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda n: ask(max_tokens=n).choices[0].message.content, (3, 6, 9)))

    with serving(source, "--name", "pear", "--device", DEVICE) as running:
        assert answers(running) == answers(server)
    words = ["chat", source, "--tokens", 5, "--temperature", 0]
    expected, found = (run(*words, "--device", device, input="Hello\nAgain\n") for device in ("cpu", DEVICE))
    assert found.returncode == 0 and found.stdout == expected.stdout and expected.stdout.strip()


def test_requests_that_share_a_batch_get_their_own_answers(server):
    def ask(i):
        asked = {"prompt": "The wall " * (1 + 7 * i), "max_tokens": 40 + 9 * i, "seed": i, "temperature": i % 2}
        return server.client.completions.create(model="pear", **asked).choices[0].text

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


def test_stop_texts_and_several_choices(server):
    ask = lambda **more: server.client.completions.create(model="pear", max_tokens=30, seed=1, **more).choices  # noqa: E731
    text = ask(prompt="The")[0].text
    stop = re.search("[a-z]{2}", text[3:])[0]
    assert [(c.text, c.finish_reason) for c in ask(prompt="The", stop=stop)] == [(text.partition(stop)[0], "stop")]
    assert len({choice.text for choice in ask(prompt=["The", "A"], n=2, temperature=1)}) == 4


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"{", 400, "JSON"),
        (b"[" * 50_000, 400, "nest"),
        ({"prompt": "a" * 200_000}, 413, "over 100000 bytes"),
        ({"prompt": "a", "max_tokens": 600}, 400, "context length of 600"),
        ({"prompt": [999]}, 400, "999"),
        ({"prompt": "a", "logprobs": 2}, 400, "logprobs"),
        ({"prompt": "a", "model": "apple"}, 404, "apple"),
    ],
    ids=["cut off", "deep", "large", "long", "no such token", "unsupported", "no such model"],
)
def test_a_bad_request_gets_its_reason(server, body, status, reason):
    with server.post(body) as reply:
        assert reply.status == status and reason in json.load(reply)["error"]["message"]


def test_a_key_is_required_if_there_is_one_and_web_pages_need_one(server, source):
    assert server.status_of({"prompt": "a"}, Origin="null") == server.status_of({"prompt": "a"}, Host="pear") == 403
    with serving(source, "--key", "secret", key="secret") as locked:
        assert locked.status_of({"prompt": "a"}) == locked.status_of({"prompt": "a"}, Authorization="Bearer s") == 401
        assert locked.client.completions.create(model="any", prompt="a").usage.completion_tokens == 16
    assert str(server.port) in refusal("serve", source, "--port", server.port)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_drops_frees_its_place(stream, source):
    endless, short = {"prompt": "a", "max_tokens": 99_000, "stream": stream}, {"prompt": "a", "max_tokens": 1}
    with serving(source, "--batch", 1, "--queue", 0, "--context", 100_000) as server:
        (holder := server.connection()).request("POST", "/v1/completions", json.dumps(endless))
        time.sleep(0.5)
        assert server.status_of(short) == 429
        holder.close()
        eventually(lambda: server.status_of(short) == 200)


def test_clients_that_stall_hold_up_no_other_and_are_dropped(source):
    with serving(source, "--timeout", 1, "--batch", 2, "--context", 100_000) as server:
        stalled = [socket.create_connection(("127.0.0.1", server.port), timeout=30) for _ in range(3)]
        stalled[1].sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        body = json.dumps({"prompt": "a", "max_tokens": 99_000, "stream": True}).encode()
        stalled[2].sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        assert server.status_of({"prompt": "a"}) == 200
        for silent in stalled[:2]:
            assert not silent.makefile("rb").read().startswith(b"HTTP/1.1 200")
        for each in stalled:
            each.close()


def test_memory_is_flat_over_ten_thousand_requests(source):
    with serving(source, "--prefix-memory", 0.001) as server:

        def ask(first):
            connection = server.connection()
            for i in range(first, first + 250):
                body = {"prompt": f"{i} " + "The wall " * (i % 40), "max_tokens": 2, "stream": i % 2 == 0}
                with server.post(body, connection) as reply:
                    assert reply.status == 200 and reply.read()
            connection.close()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(ask, range(0, 2000, 250)))
            warm = server.resident_bytes()
            list(pool.map(ask, range(2000, 10_000, 250)))
        assert server.resident_bytes() - warm < 4e6


def test_a_model_that_was_taught_a_tool_calls_it(source, tmp_path):
    tools, call = [{"type": "function", "function": {"name": "f"}}], {"name": "f", "arguments": {"a": 1}}
    asked = [{"role": "user", "content": "Go"}]
    record = {"tools": tools, "messages": [*asked, {"role": "assistant", "tool_calls": [{"function": call}]}]}
    data = write_lines(tmp_path / "calls.jsonl", [record])
    task = {"kind": "chat", "data": data, "validation": data, "allow_overlap": True}
    settings = {"task": task, "model.from": source, "train": {"steps": 200, "batch": 1}, "optimizer.lr": 0.01}
    palmette.train(None, tmp_path / "run", settings=settings)
    with serving(tmp_path / "run") as server:
        chat, request = (
            server.client.chat.completions,
            {"model": "m", "messages": asked, "tools": tools, "temperature": 0},
        )
        with chat.stream(**request) as stream:
            choices = [stream.get_final_completion().choices[0], chat.create(**request).choices[0]]
        for choice in choices:
            (made,) = choice.message.tool_calls
            assert (choice.finish_reason, made.function.name, json.loads(made.function.arguments)) == (
                "tool_calls",
                "f",
                {"a": 1},
            )
        outcome = {"role": "tool", "tool_call_id": made.id, "content": "2"}
        assert (
            chat.create(
                **request | {"messages": [*asked, choice.message, outcome], "max_tokens": 3}
            ).usage.prompt_tokens
            > 30
        )
