"""`eval --against`, beside the same figures from transformers' logits."""

import palmette
import pytest
import torch
from devices import TWINS, counted
from support import random_model, refusal, result, run, save, write_lines
from transformers import AutoTokenizer


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Their vocabulary takes three slices of the output layer."""
    folder = tmp_path_factory.mktemp("pair")
    models = [random_model("llama", vocab_size=6500) for _ in range(2)]
    with torch.no_grad():
        for parameter in models[0].parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    return models, [save(model, folder / name) for model, name in zip(models, "ab", strict=True)]


def expected(models, ids, first=1):
    with torch.no_grad():
        q, p = (model(ids).logits[:, first - 1 : -1].double().log_softmax(2) for model in models)
    own, other = ((-x.gather(2, ids[:, first:, None]).mean()).exp().item() for x in (q, p))
    return {
        "kl": (p.exp() * (p - q)).sum(2).mean().item(),
        "same_top_token": (p.argmax(2) == q.argmax(2)).double().mean().item(),
        "perplexity": own,
        "against_perplexity": other,
    }


def test_on_a_text_from_both_doors_and_on_a_device(pair, text):
    models, (own, other) = pair
    ids = torch.tensor(AutoTokenizer.from_pretrained(own)(text.read_text()).input_ids[: 40 * 32]).view(40, 32)
    wanted = expected(models, ids)
    assert 0.3 < wanted["same_top_token"] < 0.95
    words = ["eval", own, "--against", other, "--text", text, "--window", 32, "--windows", 40]
    from_python = palmette.evaluate(own, text, against=other, window=32, windows=40)
    for found in (result(*words), counted(*words, env=TWINS)[0], from_python):
        assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
    assert f"{100 * wanted['same_top_token']:.1f}%" in run(*words).stdout


def test_only_the_answers_of_conversations_count(pair, tmp_path):
    models, (own, other) = pair
    template = tmp_path / "plain.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    data = write_lines(tmp_path / "chats.jsonl", [{"prompt": "The old pear", "completion": "trains a wall."}])
    found = result("eval", own, "--against", other, "--text", data, "--template", template)
    ids = AutoTokenizer.from_pretrained(own)("The old pear\ntrains a wall.\n", return_tensors="pt").input_ids
    asked = len(AutoTokenizer.from_pretrained(own)("The old pear\n").input_ids)
    assert found["kl"] == pytest.approx(expected(models, ids[:, : asked + found["tokens"]], asked)["kl"], rel=1e-3)


def test_a_model_is_no_distance_from_itself(pair, text):
    found = palmette.evaluate(pair[1][0], text, against=pair[1][0], window=32, windows=4)
    assert (found["kl"], found["same_top_token"]) == (0, 1)


def test_models_with_other_tokens_are_refused(pair, text, tmp_path):
    words = ["eval", pair[1][0], "--text", text, "--window", 32, "--against"]
    assert "has 6500 tokens" in refusal(*words, save(random_model("llama"), tmp_path / "smaller"))
    swapped = save(pair[0][1], tmp_path / "swapped") / "tokenizer.json"
    swapped.write_text(swapped.read_text().replace('"!":', '"!!":'))
    assert "different tokenizers" in refusal(*words, swapped.parent)
