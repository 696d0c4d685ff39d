"""Small models, texts and a way to run the command."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
import transformers
from command import run
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).parents[2]
MPIRUN = ["mpirun", "--oversubscribe", "--allow-run-as-root", "--mca", "btl", "self,sm", "--mca", "pml", "ob1"]
VOCABULARY = 320
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA_SHAPE = {"intermediate_size": 48, "num_key_value_heads": 2}


def shared(name):
    """Public data. Under CI=true conftest.py turns this skip, like those below, into a failure."""
    path = Path(os.environ.get("PALMETTE_SHARED", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"needs a shared file: {path}")
    return path


def hub_model(name, files=("config.json", "tokenizer*.json", "model.safetensors")):
    try:
        return snapshot_download(name, allow_patterns=list(files))
    except Exception as error:
        pytest.skip(f"the hub does not serve {name}: {error}")


def programs_of(variable):
    """The folder of programs of an environment that `./run test` creates, and names in this variable."""
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set; `./run test` creates that environment")
    return Path(os.environ[variable]) / "bin"


def prose(sentences, seed=0):
    choose = random.Random(seed).choice
    nouns = ["pear", "apple", "gardener", "wall", "branch", "wire", "frost", "caf\u00e9"]
    verbs = ["trains", "follows", "shades", "bends", "outgrows"]
    gaps = "  \n"
    return "".join(f"The {choose(nouns)} {choose(verbs)} a {choose(nouns)}.{choose(gaps)}" for _ in range(sentences))


def questions(count):
    """The right choice is the one that the prose could go on with."""
    draw = random.Random(0)
    asked = []
    for index in range(count):
        choices = ["trains a wall.", "wire The", "a a caf\u00e9 frost bends"]
        draw.shuffle(choices)
        question = prose(draw.randrange(4), index) + "The pear"
        asked.append({"question": question, "choices": choices, "answer": choices.index("trains a wall.")})
    return asked


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def random_model(family, **changes):
    extra = {"gpt2": {}, "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32}}.get(family, LLAMA_SHAPE)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SHAPE, **extra, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # Fresh models have zero biases and unit gains, which would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    return model


def save(model, folder, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([prose(200)], trainer)
    model.save_pretrained(folder, **options)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def load(folder):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not problems["missing_keys"] and not problems["mismatched_keys"]
    return model.eval()


def tensors(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def windows_of(folder, text, length):
    ids = Tokenizer.from_file(str(Path(folder) / "tokenizer.json")).encode(text).ids
    return torch.tensor(ids[: len(ids) // length * length]).view(-1, length)


@torch.no_grad()
def perplexity(model, windows):
    return model(windows, labels=windows).loss.exp().item()


def result(*words, **options):
    done = run(*words, "--json", **options)
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    assert done.returncode == (1 if found.get("solved") is False else 0), done.stderr
    assert "no graph could be captured" not in done.stderr  # On a real GPU, some of those end the run.
    return found


def refusal(*words, status=2, **options):
    done = run(*words, **options)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    return done.stderr
