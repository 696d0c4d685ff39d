"""The parts of a step combine freely: masks with shards, codecs, stages and slices."""

import pytest
from support import refusal, result, tensors
from training import EXAMPLES, config_file, distance, metrics, parallel, rewound, same_bits, train

PRUNING = {"sparse__sparsity": 0.7, "sparse__rounds": 4, "model__init": "normal", "optimizer__name": "adamw"}


def zeros(folder):
    return {name: weight == 0 for name, weight in tensors(folder).items() if name.endswith("proj.weight")}


def assert_sparse(folder, share=0.7):
    masks = zeros(folder)
    assert sum(mask.sum() for mask in masks.values()) / sum(mask.numel() for mask in masks.values()) == pytest.approx(
        share, abs=0.002
    )


@pytest.mark.parametrize(
    ("ranks", "layout", "changes"),
    [
        (2, parallel(shard=3), {}),
        (2, parallel(shard=1), {}),
        (2, parallel(shard=2), {"optimizer__name": "muon"}),
        (2, parallel(shard=3), {"optimizer__name": "muon"}),
        (2, parallel(stages=2), {"sparse__scope": "model"}),
        (2, parallel(tensor=2), {"optimizer__name": "muon", "model__heads": 2}),
        (4, parallel(stages=2, shard=3), {}),
        (1, {"train__memory": 8}, {}),
    ],
    ids=str,
)
def test_any_layout_prunes_as_one_process_does(tmp_path, text, ranks, layout, changes):
    settings = PRUNING | changes
    train(tmp_path / "one", text, **settings, sparse__kernels=False)
    train(tmp_path / "two", text, "--ranks", ranks, **settings, **layout)
    assert_sparse(tmp_path / "two")
    one, two = zeros(tmp_path / "one"), zeros(tmp_path / "two")
    assert min((one[name] == two[name]).float().mean() for name in one) > 0.99
    assert distance(tmp_path / "two", tmp_path / "one") < 0.02


@pytest.mark.parametrize("method", ["powersgd", "top-k", "decoupled-momentum"])
def test_a_codec_does_not_fill_the_zeros_in(tmp_path, text, method):
    settings = {key: value for key, value in PRUNING.items() if key != "optimizer__name"}
    found = train(tmp_path / "run", text, "--ranks", 2, **settings, **parallel(method))
    assert_sparse(tmp_path / "run")
    assert found["validation_loss"] < metrics(tmp_path / "run", "loss")[0][1]


def test_no_error_feedback_gathers_on_the_zeros_of_a_pruned_model(tmp_path, text):
    train(tmp_path / "pruned", text, **PRUNING)
    start = {"model__from": str(tmp_path / "pruned"), "model__width": None, "model__context": None}
    train(tmp_path / "tuned", text, "--ranks", 2, **start, **parallel("top-k", shard=1, keep=4))
    before, after = zeros(tmp_path / "pruned"), zeros(tmp_path / "tuned")
    assert all(before[name].equal(after[name]) for name in before)
    state = tensors(tmp_path / "tuned" / "checkpoints")
    for name, mask in before.items():
        residual = state[f"parallel/{name}.residual"]
        assert residual.any() and not residual[mask].any()


def test_a_sharded_run_resumes_between_rounds_to_the_same_bits(tmp_path, text):
    settings = PRUNING | parallel(shard=3) | {"train__checkpoint_every": 10, "sparse__end": 0.9}
    train(tmp_path / "whole", text, "--ranks", 2, **settings)
    train(rewound(tmp_path / "whole", tmp_path / "again"), text, "--ranks", 2, "--resume", **settings)
    assert same_bits(tmp_path / "whole", tmp_path / "again")


def test_masks_move_between_layouts(tmp_path, text):
    settings = PRUNING | {"train__checkpoint_every": 10, "sparse__end": 0.9, "model__heads": 2}
    train(tmp_path / "whole", text, "--ranks", 2, **settings, **parallel(tensor=2))
    again = rewound(tmp_path / "whole", tmp_path / "again")
    train(again, text, "--ranks", 2, "--resume", **settings, **parallel(tensor=1, stages=2))
    assert_sparse(again)
    assert distance(again, tmp_path / "whole") < 0.02


def test_stages_with_a_codec_keep_the_zeros_of_a_pruned_model(tmp_path, text):
    train(tmp_path / "pruned", text, **PRUNING)
    start = {"model__from": str(tmp_path / "pruned"), "model__width": None, "model__context": None}
    train(tmp_path / "tuned", text, "--ranks", 4, **start, **parallel("top-k", stages=2))
    before, after = zeros(tmp_path / "pruned"), zeros(tmp_path / "tuned")
    assert all(before[name].equal(after[name]) for name in before)
    assert distance(tmp_path / "tuned", tmp_path / "pruned") > 0


def test_a_checkpoint_of_kept_entries_alone_is_refused_under_stages(tmp_path, text):
    settings = PRUNING | {"sparse__sparsity": 0.95, "model__width": 128}
    train(tmp_path / "run", text, **settings)
    config = config_file(tmp_path, text, **settings, train__steps=24, **parallel(stages=2))
    assert "cannot resume" in refusal("train", config, "-o", tmp_path / "run", "--ranks", 2, "--resume")


def test_a_run_with_sparse_layers_goes_on_under_shards_and_back(tmp_path, text):
    settings = {"sparse__sparsity": 0.95, "model__init": "normal", "model__width": 128}
    assert train(tmp_path / "run", text, **settings)["metrics"]["sparse_layers"] > 0
    sharded = train(tmp_path / "run", text, "--ranks", 2, "--resume", **settings, train__steps=24, **parallel(shard=1))
    assert sharded["metrics"]["sparse_layers"] == 0
    again = train(tmp_path / "run", text, "--resume", **settings, train__steps=28, **parallel(shard=0))
    assert again["metrics"]["sparse_layers"] > 0
    assert_sparse(tmp_path / "run", 0.95)


def test_pruning_by_gradients_works_on_sharded_weights(tmp_path, text):
    settings = PRUNING | {"sparse__method": "mfac-prune", "sparse__rounds": 2, "sparse__gradients": 8}
    train(tmp_path / "one", text, **settings, sparse__kernels=False)
    train(tmp_path / "two", text, "--ranks", 2, **settings, **parallel(shard=3))
    assert_sparse(tmp_path / "two")
    assert distance(tmp_path / "two", tmp_path / "one") < 0.05


def test_a_classifier_prunes_under_shards(tmp_path):
    flags = [f"--set={key}" for key in ("sparse.sparsity=0.5", "parallel.shard=2", "train.steps=200")]
    found = result("train", EXAMPLES / "spirals.toml", "-o", tmp_path / "run", "--ranks", 2, *flags)
    hidden = max((w for w in tensors(tmp_path / "run").values() if w.dim() == 2), key=lambda w: w.numel())
    assert (hidden == 0).float().mean() == pytest.approx(0.5, abs=0.01) and found["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (parallel("diloco"), "at every step"),
        (parallel(stages=2, schedule="2bw"), "empties at each step"),
        ({"train__memory": 8, "sparse__method": "mfac-prune"}, "rules out train.memory"),
        (parallel(shard=1) | {"sparse__kernels": True}, "plain ddp"),
    ],
)
def test_what_does_not_compose_is_refused(tmp_path, text, changes, complaint):
    assert complaint in refusal("train", config_file(tmp_path, text, **PRUNING | changes), "-o", tmp_path / "run")
