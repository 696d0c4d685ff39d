"""Chat templates against transformers, on the real ones that the package trl ships."""

import json
import re
import subprocess
import sys

import palmette_hooks
import pytest
from support import random_model, refusal, save
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

TRL = "trl==1.21.0"
PROPERTIES = {
    "city": {"type": "string", "description": "A city"},
    "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "place": {"type": "object", "properties": {"x": {"type": ["number", "null"]}}, "required": ["x"]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<Today's> °C", "parameters": PARAMETERS}}]
ARGUMENTS = {"unit": "c", "city": "Zürich's", "days": [1, 2.5, 1e-7, 1e22], "place": {"x": None, "y": True}}
SYSTEM = {"role": "system", "content": ' Be <brief> & "given0". '}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": '{"given3": 3}'}


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(arguments, count=1):
    return [{"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": arguments}}] * count


def in_parts(messages):
    return [m | {"content": [{"type": "text", "text": m["content"]}]} if m["content"] else m for m in messages]


PLAIN = [
    [user("Hi")],
    [SYSTEM, user(" é\n"), answer(" Yes.\n"), user("{{ 1 + 1 }}{% raw %}")],
    [user("a"), answer("b", reasoning_content="r", thinking="r"), user("c"), answer("d", reasoning_content="s\n")],
    [user("a"), answer("<think>\nr\n</think>\n\nb"), user("c"), answer("<think>x</think>d")],
]
WITH_TOOLS = [
    [SYSTEM, user("w?"), answer("", tool_calls=calls(ARGUMENTS)), RESULT],
    [user("w?"), answer(None, tool_calls=calls(json.dumps(ARGUMENTS))), RESULT],
    [user("w?"), answer("So", tool_calls=calls(ARGUMENTS, 2), reasoning_content="hm"), RESULT, RESULT, answer("3")],
]


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, TRL], check=True)
    found = {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("trl/chat_templates/*.jinja"))}
    assert len(found) > 200
    return found


def theirs(source, variables):
    try:
        return _compile_jinja_template(source).render(**variables)
    except Exception:
        return None


def test_every_template_writes_the_same_text_or_refuses_alike(templates):
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "documents": None}
    cases = [
        tokens | {"messages": form(messages), "tools": tools, "add_generation_prompt": prompts} | thinking
        for messages in PLAIN + WITH_TOOLS
        for form in (list, in_parts)
        for tools, prompts, thinking in ((None, True, {}), (TOOLS, False, {"enable_thinking": False}))
    ]
    for name, source in templates.items():
        expected = [theirs(source, case) for case in cases]
        assert palmette_hooks.render(source, [json.dumps(case) for case in cases]) == expected, name
        assert any(expected), name


@pytest.mark.parametrize("tools", [False, True])
def test_every_template_gives_the_same_ids_and_trains_on_the_answers_alone(tools, templates, tmp_path):
    """The words that the assistant says begin with `said`, and all others with `given`."""
    save(random_model("llama", vocab_size=1000), tmp_path)
    messages = [user("given1"), answer("said1"), user("given2"), answer("said2")]
    if tools:
        messages[1:3] = [answer("", tool_calls=calls({"city": "said1"})), RESULT]
    plain, compared = json.loads((tmp_path / "tokenizer.json").read_text()), 0
    for name, source in templates.items():
        (tmp_path / "tokenizer.json").write_text(json.dumps(plain))
        (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        tokenizer = AutoTokenizer.from_pretrained(tmp_path)
        marks = sorted(set(re.findall(r"<[|\uff5c][^<>\s'\"]+>|</?\w*(?:turn|end|think|tool_call)\w*\|?>", source)))
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": marks})
        tokenizer.chat_template = source
        tokenizer.save_pretrained(tmp_path)
        extra = {"tools": TOOLS} if tools else {}
        texts = {form: theirs(source, {"messages": form(messages), **extra}) or "" for form in (list, in_parts)}
        forms = [form for form, text in texts.items() if "said1" in text and "given1" in text and "'text'" not in text]
        if not forms:
            continue  # It has no place for tools.
        ids, trained = palmette_hooks.encode_record(str(tmp_path), json.dumps({"messages": messages} | extra))
        wholes = [tokenizer.apply_chat_template(form(messages), **extra)["input_ids"] for form in forms]
        assert ids in [whole[: len(ids)] for whole in wholes], name  # What follows the last answer is not run.
        learnt = tokenizer.decode([token for token, flag in zip(ids, trained, strict=True) if flag])
        assert "said1" in learnt and "said2" in learnt and "given" not in learnt, (name, learnt)
        compared += 1
    assert compared > (130 if tools else 200)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 7 // -2 }} {{ -7 % 3 }} {{ 2 ** 10 / 4 }} {{ 1e16 }} {{ 0.1 + 0.2 }} {{ 1 < 2 < 2 }} {{ none or 'a' }}",
        "{{ 'aé😀b'[1:-1] }} {{ 'aé😀b'|length }} {{ ' a  b '.split() }} {{ 'a,b,c'.rsplit(',', 1) }}",
        "{{ 'ÉA'.lower() }} {{ 'a b'.title() }}",
        "{% set x = 1 %}{% for i in range(3) %}{% set x = x + i %}{{ x }}{{ loop.revindex }}{% endfor %}{{ x }}",
        "{% for i in [1, 2, 3] %}{% if i == 1 %}{% continue %}{% endif %}{{ i }}{% break %}{% endfor %}",
        "  {% if true %}\n a {#- c #}\n  {%+ endif -%}\n b\n",
        "{{ {'b': [1, (2,)], 'a': \"it's\"} }} {{ {'b': 1, 'a': 'é'}|tojson(indent=2, sort_keys=true) }}",
        "{{ ''.__class__ }}{{ missing }}{{ missing|default('d') }}",
        "{{ missing.a }}",
        "{{ [1].append(2) }}",
    ],
)
def test_the_language_is_jinjas(source):
    assert palmette_hooks.render(source, ["{}"]) == [theirs(source, {})]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "too long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deep"),
        ("{{ 'a' * 10 ** 12 }}", "MiB"),
        ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "deep"),
        ("{% include '/etc/passwd' %}", "include"),
        ("\n{{ raise_exception('Roles must alternate') }}", "line 2"),
    ],
    ids=["time", "recursion", "output", "nesting", "files", "its own error"],
)
def test_a_template_is_stopped_with_the_reason(source, reason, trained, tmp_path):
    (tmp_path / "t.jinja").write_text(source)
    assert reason in refusal("generate", trained, "--prompt", "a", "--chat", "--template", tmp_path / "t.jinja")
