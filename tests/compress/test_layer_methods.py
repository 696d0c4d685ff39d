"""The Python module, and each solver against its published formulas, written plainly in float64."""

import palmette
import pytest
import torch
from support import result

ROWS, WIDTH = 20, 288


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    x = torch.nn.functional.gelu(torch.randn(1500, WIDTH) + torch.randn(1500, 12) @ torch.randn(12, WIDTH) / 2)
    x = (x * torch.randn(WIDTH).mul(0.5).exp()).double()
    return torch.randn(ROWS, WIDTH).double(), x.T @ x


def top(scores, group, keep):
    flat = scores.abs().reshape(-1, group)
    return torch.zeros_like(flat, dtype=torch.bool).scatter(1, flat.topk(keep).indices, True).view(scores.shape)


def project(scores, pattern):
    return top(scores, 4, 2) if pattern == "2:4" else top(scores, scores.numel(), scores.numel() // 2)


def damped(gram):
    return gram + 0.01 * gram.diag().mean() * torch.eye(WIDTH)


def ria(weight, gram, pattern):
    size = weight.abs()
    return weight * project((size / size.sum(0) + size / size.sum(1, keepdim=True)) * gram.diag() ** 0.25, pattern)


def sparsegpt(weight, gram, pattern):
    upper = torch.linalg.cholesky(damped(gram).inverse(), upper=True)
    weight, mask = weight.clone(), torch.zeros_like(weight, dtype=torch.bool)
    span = 4 if pattern == "2:4" else 128
    for j in range(WIDTH):
        if j % span == 0:
            mask[:, j : j + span] = project((weight / upper.diag())[:, j : j + span], pattern)
        weight -= torch.outer(weight[:, j] * ~mask[:, j] / upper[j, j], upper[j])
    return weight * mask


def admm(weight, gram, pattern):
    norms = gram.diag().sqrt()
    curvature = gram / torch.outer(norms, norms) + 0.1 * torch.eye(WIDTH)
    target = weight * norms
    free, dual = target, torch.zeros_like(target)
    for step in range(1, 21):
        if step <= 15:
            scores = free + dual
            if pattern == "2:4":
                scores = scores.masked_fill(top(scores, 4, 2), torch.inf)
            dropped = int(0.5 * (1 - (1 - step / 15) ** 3) * scores.numel() + 1e-9)
            mask = top(scores, scores.numel(), scores.numel() - dropped)
        sparse = (free + dual) * mask
        dual = dual + free - sparse
        free = (target @ curvature + sparse - dual) @ (curvature + torch.eye(WIDTH)).inverse()
    return (free + dual) * mask / norms


def alps(weight, gram, pattern):
    """The branch that grows the penalty, and an exact refit in place of the conjugate gradients."""
    norms = damped(gram).diag().sqrt()
    curvature, target = damped(gram) / torch.outer(norms, norms), weight * norms
    checked = project(target, pattern)
    sparse, dual, rho = target * checked, torch.zeros_like(target), 0.1
    for step in range(1, 301):
        free = (target @ curvature - dual + rho * sparse) @ (curvature + rho * torch.eye(WIDTH)).inverse()
        mask = project(free + dual / rho, pattern)
        sparse = (free + dual / rho) * mask
        dual = dual + rho * (free - sparse)
        if step % 3 == 0:
            changed, checked = (mask != checked).sum() / mask.sum(), mask
            if changed == 0 or (step > 30 and changed < 0.0003):
                break
            rho *= 1.3 if changed > 0.1 else 1.2 if changed > 0.005 else 1.1
    fitted = torch.zeros_like(target)
    for row, kept in enumerate(project(free, pattern)):
        fitted[row, kept] = torch.linalg.solve(curvature[kept][:, kept], (target[row] @ curvature)[kept])
    return fitted / norms


@pytest.mark.parametrize("pattern", ["matrix", "2:4"])
@pytest.mark.parametrize("reference", [ria, sparsegpt, admm, alps])
def test_solver_follows_its_formulas(layer, reference, pattern):
    settings = {"alps.polish": 100} if reference is alps else {}
    pruned = palmette.prune_layer(*layer, method=reference.__name__, pattern=pattern, settings=settings)
    expected = reference(*layer, pattern)
    # Rounding may tip a near tie, which then changes that row.
    same_rows = (pruned.mask == (expected != 0)).all(1)
    assert same_rows.sum() >= ROWS - 2
    torch.testing.assert_close(pruned.weight[same_rows], expected[same_rows].float(), atol=2e-3, rtol=0)


def test_python_and_the_command_list_the_same_methods():
    listed = {m["name"]: {o["name"]: o["default"] for o in m["options"]} for m in result("methods")["methods"]}
    assert listed == {m["name"]: m["options"] for m in palmette.methods()}
    assert {"magnitude", "wanda", "ria", "sparsegpt", "admm", "alps", "sparseswaps", "sparsefw", "refit", "owl"} < set(
        listed
    )


def test_bad_tensors_raise_value_error(layer):
    weight, gram = layer
    dense = torch.ones_like(weight, dtype=torch.bool)
    for arguments, options, words in [
        ((weight.T, gram), {}, "needs a gram of"),
        ((weight / 0, gram), {}, "weight holds NaN"),
        ((weight, gram.tril()), {}, "symmetric"),
        ((weight.long(), gram), {}, "floating-point"),
        (layer, {"sparsity": 1.0}, "outside"),
        (layer, {"mask": dense}, "makes its own mask"),
        (layer, {"mask": dense, "method": "sparseswaps", "pattern": "2:4"}, "does not follow the pattern"),
    ]:
        with pytest.raises(ValueError, match=words):
            palmette.prune_layer(*arguments, **options)
