"""Images and conversations as people save them, and those that cannot be used."""

import base64
import gzip
import html
import json
import shutil
import struct
import zlib

import numpy as np
import palmette
import pytest
from chats import data_file, for_both, load, picture, processor_of, said, scrambled, supervised_loss, train
from PIL import Image, ImageOps
from support import edit_json, refusal, write_lines

ASKED = [said("user", "Where?", 1), said("assistant", "There.")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scrambled(tmp_path_factory.mktemp("model"))


def loss_on(model, path, **own):
    settings = {"model.from": model, "train.batch": 1} | for_both(path) | own
    return train(path.parent / "run", settings, force=True)["loss"]


def loss_of(model, image, **own):
    return loss_on(model, write_lines(image.parent / "a.jsonl", [{"messages": ASKED, "images": [image.name]}]), **own)


def noise(*shape, kind=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(kind).max + 1, shape, dtype=kind)


def on_white(path):
    image = Image.open(path).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def turned(code):
    exif = Image.Exif()
    exif[0x0112] = code
    return {"exif": exif}


COLOUR, DEEP = Image.fromarray(noise(21, 30, 3)), noise(21, 30, kind=np.uint16)
SAVED = {
    "grey.png": (COLOUR.convert("L"), {}),
    "bits.png": (COLOUR.convert("1"), {}),
    "palette.png": (COLOUR.quantize(7), {"transparency": 2}),
    "alpha.png": (Image.fromarray(noise(21, 30, 4)), {}),
    "grey-alpha.png": (Image.fromarray(noise(21, 30, 2)), {}),
    "deep.png": (Image.fromarray(DEEP), {}),
    "turned.png": (COLOUR, turned(6)),
    "grey.jpg": (COLOUR.convert("L"), {"progressive": True}),
    "inks.jpg": (COLOUR.convert("CMYK"), {}),
    "misnamed.png": (COLOUR, {"format": "JPEG"}),
} | {f"turned-{code}.jpg": (COLOUR, turned(code)) for code in range(2, 9)}


@pytest.mark.parametrize("name", SAVED)
def test_an_image_reads_as_a_viewer_shows_it(model, tmp_path, name):
    image, options = SAVED[name]
    image.save(tmp_path / name, **options)
    plain = ImageOps.exif_transpose(Image.open(tmp_path / name)) if "turned" in name else on_white(tmp_path / name)
    (Image.fromarray((DEEP / 257).round().astype(np.uint8)) if "deep" in name else plain).save(tmp_path / "plain.png")
    assert loss_of(model, tmp_path / name) == loss_of(model, tmp_path / "plain.png")


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        ((333, 101), {"size": {"longest_edge": 70}}),
        ((3, 200), {"resample": 3}),
        ((1, 1), {"resample": 2, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}),
        ((40, 33), {"do_image_splitting": False}),
        ((40, 33), {"do_resize": False}),
        ((40, 33), {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 32}}),
    ],
)
def test_the_processor_is_that_of_transformers(model, tmp_path, size, changes):
    folder = shutil.copytree(model, tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())["image_processor"] | changes
    tokens = (settings["max_image_size"]["longest_edge"] // 8) ** 2
    edit_json(folder / "processor_config.json", image_processor=settings, image_seq_len=tokens)
    record = {"messages": ASKED, "images": [picture(tmp_path / "a.png", size)]}
    wanted = supervised_loss(load(folder), processor_of(folder), [record], tmp_path).item()
    assert loss_of(folder, tmp_path / "a.png") == pytest.approx(wanted, rel=2e-6)


def test_the_usual_forms_of_a_record_and_a_file_read_alike(model, tmp_path):
    wanted = loss_of(model, tmp_path / picture(tmp_path / "a.png", (20, 20)))
    inline = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": inline}}, {"type": "text", "text": "Where?", "index": None}]
    for record in [
        {"Messages": [{"Role": "User", "Content": "Where?"}, ASKED[1]], "Images": [str(tmp_path / "a.png")]},
        {"messages": [{"role": "user", "content": parts}, ASKED[1]], "images": None},
        {"prompt": "Where?", "completion": "There.", "image": {"bytes": None, "path": "a.png"}},
        {"conversations": [{"from": "human", "value": "Where?"}, {"from": "gpt", "value": "There."}], "image": "a.png"},
    ]:
        assert loss_on(model, write_lines(tmp_path / "b.jsonl", [record])) == wanted
    line = json.dumps(record)
    for data in [
        f"\r\n{line}\r\n\r\n".encode("utf-8-sig"),
        line.encode("utf-16"),
        gzip.compress(line.encode()),
        json.dumps([record], indent=1).encode(),
    ]:
        (tmp_path / "c.json").write_bytes(data)
        assert loss_on(model, tmp_path / "c.json") == wanted


def test_a_pair_may_follow_its_prompt_or_repeat_it(model, tmp_path):
    def tokens(record):
        own = {"model.from": model, "task.stage": "dpo", "train.batch": 1}
        return train(tmp_path / "run", data_file(tmp_path, [record]), own, force=True)["metrics"]["sample_tokens"]

    start = [said("user", "A long question"), said("assistant", "Which?"), said("user", "This")]
    ends = {"chosen": [said("assistant", "Yes")], "rejected": [said("assistant", "No")]}
    wanted = tokens({"prompt": start} | ends)
    assert tokens({"prompt": "A long question"} | {key: start[1:] + end for key, end in ends.items()}) == wanted
    assert tokens({"prompt": "A long question"} | {key: start + end for key, end in ends.items()}) == wanted
    with pytest.raises(ValueError, match="neither answers the prompt nor repeats it"):
        tokens({"prompt": "Another"} | {key: start + end for key, end in ends.items()})


def claiming(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


def test_bad_samples_are_named_before_training_or_skipped_with_a_count(model, tmp_path):
    for name in ("a.png", "a.jpg"):
        picture(tmp_path / name, (60, 60))
        (tmp_path / f"cut-{name}").write_bytes((tmp_path / name).read_bytes()[:-300])
    (tmp_path / "huge.png").write_bytes(claiming(200_000, 200_000))
    good = {"messages": ASKED, "images": ["a.png"]}
    faults = [
        (good | {"images": ["gone.png"]}, "gone.png: there is no such file"),
        (good | {"images": ["cut-a.png"]}, "damaged PNG"),
        (good | {"images": ["cut-a.jpg"]}, "damaged JPEG"),
        (good | {"images": ["huge.png"]}, "200000 x 200000 pixels, beyond the limit"),
        (good | {"images": ["http://localhost/a.png"]}, "not fetched"),
        (good | {"images": ["a.png", "a.jpg"]}, "1 image marker and 2 images"),
        (good | {"messages": ASKED[:1]}, "no assistant turn"),
        ({"prompt": "a" * 600, "completion": "b"}, "task.window is 512"),
        ({"messages": [{"role": "judge", "content": "a"}]}, "role 'judge'"),
        ('{"messages": [', ""),
    ]
    path = tmp_path / "chats.jsonl"
    lines = [json.dumps(record) if isinstance(record, dict) else record for record, _ in faults]
    path.write_text("\n".join([json.dumps(good), "", *lines, json.dumps(good)]))
    (config := tmp_path / "run.toml").write_text(
        f'task.kind = "vlm"\ntask.data = "chats.jsonl"\nmodel.from = "{model}"'
    )
    first, *named = refusal("train", config, "-o", tmp_path / "run", "--quiet").splitlines()
    assert "10 samples cannot be used" in first and not (tmp_path / "run").exists()
    for number, (line, (_, reason)) in enumerate(zip(named, faults, strict=True), 3):
        assert f"chats.jsonl, line {number}" in line and reason in line
    with pytest.warns(UserWarning, match="skipping 10 samples"):
        done = palmette.train(
            config, tmp_path / "run", settings={"task.skip_bad": True, "task.allow_overlap": True, "train.steps": 1}
        )
    assert done["metrics"]["skipped"] == 10
    assert done["loss"] == pytest.approx(loss_of(model, tmp_path / "a.png"), rel=1e-5)
    assert "damaged PNG" in refusal("generate", model, "--prompt", "a", "--image", tmp_path / "cut-a.png")


def test_a_template_without_images_is_refused_unless_another_is_named(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "odd")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    image = tmp_path / picture(tmp_path / "a.png", (9, 9))
    with pytest.raises(ValueError, match="does not write <image>"):
        loss_of(folder, image)
    assert loss_of(folder, image, **{"task.template": "smolvlm"}) == loss_of(model, image)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"task.beta": 0.1}, "task.stage is sft"),
        ({"task.stage": "dpo"}, "line 1: it needs 'chosen' and 'rejected'"),
        ({"task.reward": "click"}, "line 1: it has no 'box'"),
        ({"task.stage": "align"}, "nothing to train"),
        ({"task.screens": 5}, "drawn in its place"),
        ({"model": {"connector_rate": 0, "language_rate": 0}}, "every part"),
        ({"model.vision_rate": 1, "task.cache": "a"}, "no frozen encoder"),
        ({"model.from": "", "task.stage": "align"}, "new decoder cannot be frozen"),
        ({"task.cache": "run/cache"}, "in the run's folder"),
        ({"model.patch": 4}, "for a new encoder"),
        ({"model.lora_alpha": 4}, "no model.lora_rank"),
        ({"task.start_token": False}, "gets a new template"),
        ({"optimizer.name": "lbfgs"}, "update rule"),
        ({"task.stage": "dpo", "parallel.stages": 2}, "align and sft"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(model, tmp_path, monkeypatch, own, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", {"model.from": model}, data_file(tmp_path, [{"prompt": "a", "completion": "b"}]), own)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"train.batch": 10**7, "train.micro_batch": 10**7}, "GB are free. Lower train.micro_batch to"),
        (
            {
                "task": {"stage": "grpo", "reward": "exact", "group": 4096, "new_tokens": 10**6},
                "model.context": 1 << 21,
            },
            "GB are free. Lower task.group or task.new_tokens",
        ),
        ({"model": {"vision_width": 1 << 16, "vision_layers": 99, "vision_rate": 0}}, "GB to train"),
    ],
)
def test_what_does_not_fit_in_memory_is_refused_by_key(tmp_path, own, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", data_file(tmp_path, [{"prompt": "a", "completion": "b"}]), own)


def test_a_users_text_stays_text_in_the_report(model, tmp_path):
    records = [{"prompt": "<script>alert(1)</script>", "completion": "b"}]
    train(tmp_path / "run", {"model.from": model, "task.reward": "exact"}, data_file(tmp_path, records))
    page = (tmp_path / "run/report.html").read_text()
    assert "<script>alert" in html.unescape(page) and "<script" not in page
