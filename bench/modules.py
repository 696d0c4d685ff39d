"""palmette.prune on models from the hub. Each function runs in a process of its own."""

import copy
import gzip
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import palmette
import torch
import transformers

from .harness import Measurement, serve, shared
from .layer_speeds import best_seconds


def language(name: str, windows: str, method: str, sparsity: str, output: str) -> Measurement:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches = torch.tensor(json.loads(Path(windows).read_text())).split(1)
    choice: dict[str, Any] = (
        {"held_out": 4} if method == "default" else {"method": method, "recover": False, "held_out": 0}
    )
    record = palmette.prune(model, batches, sparsity=float(sparsity), **choice)
    model.save_pretrained(output)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(output)
    return {"seconds": record["seconds"]} | {f"{stage}_seconds": s for stage, s in record["stage_seconds"].items()}


def swapped(name: str) -> Measurement:
    """Tokens a second of transformers' own generate, on a model at 60% with its layers dense or packed."""
    models = {"dense": transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)}
    prompt = torch.arange(100, 116)[None]
    palmette.prune(models["dense"], [prompt], sparsity=0.6, method="magnitude")
    for weights in ("float32", "int8"):
        models[weights] = copy.deepcopy(models["dense"])
        palmette.to_sparse(models[weights], min_sparsity=0, weights=weights)
    work = {key: partial(m.generate, prompt, min_new_tokens=48, max_new_tokens=48) for key, m in models.items()}
    return {key: 48 / seconds for key, seconds in best_seconds(work, 3).items()}


def compared(dense: Any, batches: list[Any], sparsity: float, score: Callable[[Any], float]) -> Measurement:
    measured = {"dense": score(dense)}
    for method in ("magnitude", "default"):
        model = copy.deepcopy(dense)
        if method == "default":
            record = palmette.prune(model, batches, sparsity=sparsity)
        else:
            record = palmette.prune(model, batches[:1], sparsity=sparsity, method=method)
        measured[method] = score(model)
    return measured | {"seconds": record["seconds"], "blocks": len(record["blocks"])}


def digits(count: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        return torch.frombuffer(
            bytearray(gzip.decompress(shared(f"data/images/{name}").read_bytes())), dtype=torch.uint8
        )[header:]

    images = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[:count] / 127.5 - 1
    images = torch.nn.functional.interpolate(images, side, mode="bilinear").expand(-1, 3, -1, -1)
    return images, read("t10k-labels-idx1-ubyte.gz", 8)[:count].long()


def vision(name: str, side: str, calibration: str, sparsity: str) -> Measurement:
    """Accuracy on digits, with a linear head that is fitted once to the dense model's features."""
    fitted = 1000
    dense = transformers.AutoModel.from_pretrained(name).eval()
    images, labels = digits(fitted + 500, int(side))
    resized = {"interpolate_pos_encoding": True} if dense.config.model_type == "vit" else {}

    def features(model: Any, pixels: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            states = [model(part, **resized).last_hidden_state for part in pixels.split(25)]
        return torch.cat([x[:, 0] if x.dim() == 3 else x.mean((2, 3)) for x in states]).double()

    known = features(dense, images[:fitted])
    mean = known.mean(0)
    gram = (known - mean).T @ (known - mean)
    ridge = 0.1 * gram.diagonal().mean() * torch.eye(len(gram))
    head = torch.linalg.solve(gram + ridge, (known - mean).T @ torch.nn.functional.one_hot(labels[:fitted]).double())

    def accuracy(model: Any) -> float:
        return float((((features(model, images[fitted:]) - mean) @ head).argmax(1) == labels[fitted:]).float().mean())

    batches = [{"pixel_values": x} | resized for x in images[: int(calibration)].split(8)]
    return compared(dense, batches, float(sparsity), accuracy)


def t5(name: str, sparsity: str) -> Measurement:
    """Perplexity of the dense model's own German translations of unseen sentences."""
    dense = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with shared("data/text/c4_sample.jsonl").open(encoding="utf-8") as lines:
        sentences = [
            part.strip() for line in lines for part in json.loads(line)["text"].replace("\n", ". ").split(". ")
        ]
    sentences = [f"translate English to German: {text}." for text in sentences if 90 < len(text) < 110][:640]
    batches = []
    for first in range(0, len(sentences), 16):
        batch = dict(tokenizer(sentences[first : first + 16], return_tensors="pt", padding=True))
        labels = dense.generate(**batch, max_new_tokens=40, do_sample=False)[:, 1:]
        batches.append(batch | {"labels": labels.masked_fill(labels == tokenizer.pad_token_id, -100)})

    def perplexity(model: Any) -> float:
        with torch.no_grad():
            return float(torch.stack([model(**batch).loss for batch in batches[-8:]]).mean().exp())

    return compared(dense, batches[:-8], float(sparsity), perplexity)


if __name__ == "__main__":
    serve({"language": language, "vision": vision, "t5": t5, "swapped": swapped})
