"""Equations against their solutions, through `train` and `predict`."""

import json
import math
import shutil
import struct

import numpy as np
import palmette
import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, result, shared

EXAMPLES = ROOT / "examples"
SQUARE = {"x": [0, 1], "y": [0, 1]}
STRIP = {"x": [0, 1], "t": [0, 1]}
POISSON = {"domain": SQUARE, "equation": "laplace(u) = 4", "boundary": "u = x^2 + y^2", "exact": "x^2 + y^2"}


def solve(folder, task, steps=60, resume=False, **sections):
    settings = {
        "task": {"kind": "pde", "points": 200, "boundary_points": 64, "accuracy": 0} | task,
        "model": {"width": 8, "layers": 2},
        "train": {"steps": steps},
    }
    for name, values in sections.items():
        settings[name] = settings.get(name, {}) | values
    settings["task"] = {key: value for key, value in settings["task"].items() if value is not None}
    return palmette.train(None, folder / "run", settings=settings, force=not resume, resume=resume)


PROBLEMS = {
    "an ordinary equation": {
        "domain": {"t": [0, 3]},
        "equation": "u_tt + u",
        "initial": ["u = 0", "u_t = 1"],
        "exact": "sin(t)",
    },
    "a beam": {
        "domain": {"x": [0, 1]},
        "equation": "u_xxxx = 24",
        "boundary": ["u = 0", "u_n = 0"],
        "exact": "x^2*(1 - x)^2",
    },
    "Neumann and Robin": {
        "domain": SQUARE,
        "equation": "laplace(u) = 0",
        "exact": "exp(x)*cos(y)",
        "boundary": [
            "u_n = -cos(y) on x = 0",
            "u_n + 2*u = 3*exp(1)*cos(y) on x = 1",
            "u = exp(x)*cos(y) on y = 0 or y = 1",
        ],
    },
    "a final condition": {
        "domain": {"t": [0, 1]},
        "equation": "d(c, t)\n + c = 0",
        "final": "c = 1",
        "exact": "exp(1 - t)",
    },
    "periodic in time": {
        "domain": STRIP,
        "periodic": ["t"],
        "equation": "u_xx = 0",
        "boundary": "u = x*sin(2*pi*t)",
        "exact": "x*sin(2*pi*t)",
    },
    "a positive field": {
        "domain": {"x": [1, 2]},
        "fields": "w",
        "constants": {"u": "u_0*exp(w)", "u_0": 2},
        "equation": "u_xx = 12*sqrt(u)",
        "boundary": "u = x^4",
        "exact": "log(x^4/2)",
    },
    "a guarded power": {
        "domain": {"x": [-1, 1]},
        "equation": "u_xx = where(u > 0, u^1.5, 0) - max(x, 0)^1.5",
        "boundary": "u = x",
        "exact": "x",
    },
    "periodic": {
        "domain": STRIP,
        "periodic": ["x"],
        "equation": "u_t + u_x/4 = 0",
        "initial": "u = sin(2*pi*x)",
        "exact": "sin(2*pi*(x - t/4))",
    },
    "a system": {
        "domain": STRIP,
        "equation": ["T_t = q_x", "q_t = T_x"],
        "initial": ["T = sin(x)", "q = 0"],
        "boundary": "T = sin(x)*cos(t)",
        "exact": ["T = sin(x)*cos(t)", "q = cos(x)*sin(t)"],
    },
    "a ring": {
        "domain": {"x": [-1, 1], "y": [-1, 1]},
        "shapes": {"hole": "ball(0, 0, r)"},
        "region": "ball(0, 0, 1) - hole",
        "constants": {"r": "1/2", "k": "1 + x^2", "flux": "k*u_x"},
        "equation": "flux_x + u_yy = 2 + 6*x^2 + 2",
        "boundary": ["u_n = -2*r on hole", "u = 1 on not hole"],
        "exact": "x^2 + y^2",
    },
    "three dimensions and time": {
        "domain": SQUARE | {"z": [0, 1], "t": [0, 1]},
        "equation": "u_t = laplace(u)",
        "initial": "u = x^2 + y*z",
        "boundary": "u = x^2 + y*z + 2*t",
        "exact": "x^2 + y*z + 2*t",
    },
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_kinds_of_equation(name, tmp_path):
    assert solve(tmp_path, PROBLEMS[name], 100)["error"] < 1e-3


@pytest.mark.parametrize("name", PROBLEMS)
def test_kinds_of_equation_by_default(name, tmp_path):
    done = palmette.train(None, tmp_path, settings={"task": {"kind": "pde"} | PROBLEMS[name]})
    assert done["solved"] and done["error"] < 1e-6


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "resnet"},
        {"kind": "fourier", "frequencies": 4, "frequency_scale": 1},
        {"kind": "kan", "width": 3, "layers": 1},
        {"activation": "sin"},
        {"activation": "silu"},
    ],
    ids=str,
)
def test_kinds_of_network(model, tmp_path):
    assert solve(tmp_path, POISSON, model=model)["error"] < 1e-3


@pytest.mark.parametrize(
    ("optimizer", "steps", "error"),
    [
        ({"name": "levenberg-marquardt", "jacobian": "matrix-free", "cg_steps": 30}, 20, 1e-2),
        ({"name": "egn"}, 40, 1e-3),
        ({"name": "ssbroyden"}, 300, 1e-3),
        ({"name": "lbfgs"}, 300, 1e-2),
        ({"name": "spqn", "local_steps": 5}, 30, 0.05),
        ({"name": "soap"}, 500, 0.05),
        ({"name": "dog"}, 500, 0.5),
        ({"name": "dd-adagb2", "levels": 2, "coarsening": 4}, 30, 0.2),
        ({"name": "mofftr", "coarsening": 4}, 40, 0.2),
    ],
    ids=str,
)
def test_kinds_of_method(optimizer, steps, error, tmp_path):
    assert solve(tmp_path, POISSON, steps, optimizer=optimizer)["error"] < error


@pytest.mark.parametrize(
    "hierarchy", ["points", "depth", "width", "layers", "loss", ["points", "depth", "width"]], ids=str
)
def test_each_hierarchy_is_visited_and_its_work_counted(hierarchy, tmp_path):
    task = POISSON | ({"coarse_equation": "u_xx = 2"} if hierarchy == "loss" else {})
    optimizer = {"name": "ml-adagb2", "smoother": "adamw", "hierarchy": hierarchy, "coarsest": 3, "start_cycles": 5}
    optimizer |= {"coarsening": 4} if "points" in hierarchy else {}
    done = solve(tmp_path, task, 150, model={"kind": "resnet", "layers": 3}, optimizer=optimizer, smoother={"lr": 0.02})
    counts = done["metrics"]
    assert done["error"] < 0.35 and counts["admitted"] > 50 and counts["admitted"] + counts["refused"] == 145
    assert counts["work"] == counts["gradients"] + counts["level1.work"]
    assert 0 < counts["level1.work"] < counts["level1.gradients"] or hierarchy == "layers"


def test_a_prolongation_from_a_file(tmp_path):
    np.save(tmp_path / "p.npy", np.eye(105)[:, -9:])
    common = {"name": "ml-adagb2"}
    given = solve(tmp_path, POISSON, 5, optimizer=common | {"prolongations": [str(tmp_path / "p.npy")]})
    assert given["loss"] == solve(tmp_path, POISSON, 5, optimizer=common | {"hierarchy": "layers"})["loss"]


def test_the_inverse_example_finds_its_coefficients(tmp_path):
    done = palmette.train(EXAMPLES / "inverse.toml", tmp_path / "run", settings={"task.points": 300, "model.layers": 2})
    assert [done["metrics"][f"unknowns.{name}"] for name in "kr"] == pytest.approx([0.05, 0.7], rel=0.02)


@pytest.mark.slow
def test_the_plate_agrees_with_finite_elements(tmp_path):
    settings = {
        "task.reference": shared("data/pde/poisson1_cg_data.dat"),
        "task.points": 1200,
        "train.steps": 100,
    }
    assert (
        palmette.train(EXAMPLES / "plate.toml", tmp_path / "run", settings=settings)["error"] < 0.02
    )  # The reference has a coarse mesh.


@pytest.mark.parametrize(
    "optimizer",
    [{"name": "levenberg-marquardt"}, {"name": "lbfgs"}, {"name": "ml-adagb2", "smoother": "adamw", "start_cycles": 9}],
    ids=str,
)
def test_a_run_resumes_to_the_same_bits_in_another_process(optimizer, tmp_path):
    solve(tmp_path, POISSON | {"resample_every": 5}, 14, optimizer=optimizer, train={"checkpoint_every": 7})
    whole = load_file(tmp_path / "run" / "model.safetensors")
    max((tmp_path / "run" / "checkpoints").glob("step-*")).unlink()
    (tmp_path / "empty.toml").write_text("")
    assert result("train", tmp_path / "empty.toml", "-o", tmp_path / "run", "--resume")["step"] == 14
    torch.testing.assert_close(load_file(tmp_path / "run" / "model.safetensors"), whole, rtol=0, atol=0)


def test_new_points_gather_where_the_residual_is(tmp_path):
    task = {
        "domain": {"x": [0, 1]},
        "equation": "u = 1000*exp(-((x - 0.8)/0.02)^2)",
        "boundary_points": None,
        "resample_every": 1,
    }
    for adaptive, share in ((1, 0.5), (0, 0.1)):
        solve(tmp_path, task | {"adaptive": adaptive}, 8, optimizer={"name": "adamw"})
        points = load_file(max((tmp_path / "run" / "checkpoints").glob("step-*")))["optimizer/task.points"]
        assert ((points - 0.8).abs() < 0.05).double().mean() == pytest.approx(share, rel=0.4)


def test_every_run_names_what_stopped_it(tmp_path):
    assert solve(tmp_path, POISSON, train={"target_error": 0.01})["stop_reason"] == "target_error"
    assert solve(tmp_path, POISSON, train={"tolerance": 1e-3})["stop_reason"] == "tolerance"
    line = {"domain": {"x": [0, 1]}, "equation": "u_x = 0", "boundary": "u = x", "resample_every": 0}
    assert solve(tmp_path, line, 5000, model={"width": 1, "layers": 1})["stop_reason"] == "stalled"
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(RuntimeError, match="non-finite"):
        solve(tmp_path, POISSON | {"equation": "exp(u) = 5"}, optimizer={"name": "sgd", "lr": 1e6})
    assert json.loads((tmp_path / "run" / "run.json").read_text())["result"]["stop_reason"] == "non_finite"


@pytest.mark.parametrize(
    ("task", "sections", "message"),
    [
        ({"equation": "u_xx + k*u_yy"}, {}, "task.equation, column 8: unknown symbol 'k'"),
        ({"equation": "u_xx + v_yy"}, {}, "column 8: unknown symbol 'v_yy'"),
        ({"equation": "u_xx + u_t"}, {}, "no coordinate 't'"),
        ({"equation": "u_n = 0"}, {}, "normal derivative belongs in a boundary"),
        ({"equation": "u_xxxxx = 0"}, {}, "up to order 4"),
        ({"equation": "x = 1"}, {}, "does not involve"),
        ({"equation": "u_xx = log(x - 0.5)"}, {}, "'equation' is not finite at x = 0"),
        ({"boundary": ["u = 0", "u = 1 on x = 2"]}, {}, "item 2: 'u = 1 on x = 2' selects no points"),
        ({"boundary": "u(0, y) = 1"}, {}, "u = 0 on x = 1"),
        ({"boundary": "u = 0 on x = 0 or 1"}, {}, "column 19: this is no test"),
        ({"boundary": ["u = 0", "u = 1 on x = 1"]}, {}, "both set u at x = 1"),
        (
            {
                "shapes": {"ell": "polygon(0,0, 1,0, 1,0.5, 0.5,0.5, 0.5,1, 0,1)"},
                "region": "ell",
                "boundary": ["u = 0 on domain", "u = 1 on ell"],
            },
            {},
            "both set u at",
        ),
        ({}, {"optimizer": {"name": "ml-adagb2", "visits": 0, "reach": 2}}, "no effect: visits is 0"),
        ({"equation": "d(where(x < 0.5, 1, 10)*u_x, x)"}, {}, "would miss the jump"),
        ({"coarse_equation": "u_xx"}, {}, "coarse_equation' would have no effect"),
        ({"initial": "u = 0"}, {}, "needs a coordinate t"),
        ({"domain": {"x": [1, 1], "y": [0, 1]}}, {}, "task.domain.x is empty"),
        ({"region": "ball(5, 5, 1)"}, {}, "task.region is empty"),
        ({"region": "domain - 2"}, {}, "a shape is made of"),
        ({"constants": {"a": "b", "b": "a"}}, {}, "in a circle"),
        ({"unknowns": {"k": 1}}, {}, "unknowns.k is in no equation"),
        ({"equations": "u"}, {}, "Did you mean 'task.equation'"),
        ({}, {"model": {"activation": "relu"}}, "relu.*order 2"),
        ({}, {"model": {"kind": "kan", "degree": 2}}, "too rough"),
        ({}, {"train": {"batch": 8}}, "'train.batch' would have no effect"),
        ({}, {"train": {"warmup": 8}}, "has no rate"),
        ({}, {"smoother": {"lr": 1}}, "no smoother is named"),
        ({}, {"optimizer": {"name": "ml-adagb2", "hierarchy": "depth"}}, "needs residual blocks"),
        ({}, {"optimizer": {"name": "ml-adagb2", "hierarchy": "samples"}}, "no hierarchy 'samples'"),
        ({"exact": None}, {"train": {"target_error": 0.1}}, "no task.exact"),
    ],
)
def test_bad_input_is_refused_before_training(task, sections, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        solve(tmp_path, POISSON | task, **sections)
    assert not (tmp_path / "run").exists()


def test_an_edge_that_two_shapes_share_is_on_both(tmp_path):
    boundary = ["u = 0 on domain", "u = 1 on not domain"]
    strip = {"region": "box(0, 0.5, 0, 1)", "periodic": "y", "equation": "laplace(u)", "exact": "2*x"}
    assert solve(tmp_path, POISSON | strip | {"boundary": boundary}, 20)["error"] < 1e-3


def test_what_a_checkpoint_would_overrule_cannot_be_forced(tmp_path):
    solve(tmp_path, POISSON, 1)
    for key, value in {"train.seed": 1, "optimizer.damping": 0.5}.items():
        with pytest.raises(ValueError, match=f"'{key}' was .* Set it back\\."):
            palmette.train(None, tmp_path / "run", settings={key: value}, resume=True, force=True)


def test_what_is_doubtful_is_said(tmp_path):
    heat = {"domain": STRIP, "equation": "T_t = T_xx", "boundary": "T = 0"}
    with pytest.warns(UserWarning, match="there is no task.initial"):
        solve(tmp_path, heat, 1)
    with pytest.warns(UserWarning, match="matrix-free"):
        solve(tmp_path, POISSON, 1, optimizer={"memory": 1e-6})
    (tmp_path / "m.csv").write_text("x,t,temperature\n0.5,0.5,1\n")
    with pytest.raises(ValueError, match="no values of T"):
        solve(tmp_path, heat | {"measurements": tmp_path / "m.csv"})


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring")
    solve(folder, PROBLEMS["a ring"])
    return folder / "run"


def test_a_test_sees_each_second_derivative_on_its_own(ring):
    points = [[0.7, 0], [0, -0.8]]  # u = x^2 + y^2
    found = palmette.predict(ring, points, evaluate=["where(1 < u_xx and u_xx < 3 and 1 < u_yy, 1, 0)"])
    assert list(found.values())[-1].tolist() == [1, 1]


def test_predictions_and_their_derivatives_are_those_of_the_stored_weights(ring):
    weights, points = load_file(ring / "model.safetensors"), torch.rand(50, 2, dtype=torch.float64).requires_grad_()
    u = (points - weights["inputs.centre"]) / weights["inputs.scale"]
    for i in range(3):
        u = torch.nn.functional.linear(u.tanh() if i else u, weights[f"layers.{i}.weight"], weights[f"layers.{i}.bias"])
    u_x = torch.autograd.grad(u.sum(), points, create_graph=True)[0][:, 0]
    flux_y = torch.autograd.grad(((1 + points[:, 0] ** 2) * u_x).sum(), points)[0][:, 1]
    found = palmette.predict(ring, points, evaluate=["flux_y", "u = x"])
    assert list(found) == ["x", "y", "u", "flux_y", "u = x"]
    torch.testing.assert_close([found["u"], found["flux_y"], found["u = x"]], [u[:, 0], flux_y, u[:, 0] - points[:, 0]])


def test_the_three_formats_hold_the_same_grid(ring, tmp_path):
    for name in ("u.csv", "u.npy", "u.vtk"):
        assert result("predict", ring, "--grid", "9,5", "-o", tmp_path / name)["rows"] == 45
    table = np.load(tmp_path / "u.npy")
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "u.csv", delimiter=",", skiprows=1), table)
    squares = (table[:, :2] ** 2).sum(1)
    np.testing.assert_allclose(table[:, 2], np.where((squares >= 0.25) & (squares <= 1), squares, math.nan), atol=2e-3)
    header, data = (tmp_path / "u.vtk").read_bytes().split(b"SCALARS u double 1\nLOOKUP_TABLE default\n")
    assert b"DIMENSIONS 9 5 1\nORIGIN -1 -1 0\nSPACING 0.25 0.5 1\nPOINT_DATA 45" in header
    np.testing.assert_array_equal(np.reshape(struct.unpack(">45d", data[:-1]), (5, 9)).T.ravel(), table[:, 2])
    np.testing.assert_allclose(palmette.predict(ring, grid=9, at={"y": 0.5})["u"], table[3::5, 2])
    with pytest.raises(ValueError, match="already exists"):
        palmette.predict(ring, grid=3, output=tmp_path / "u.csv")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("x,y\n0.5,-0.25\n1,0\n", "utf-8"),
        ("0.5 -0.25\n  1\t0\n", "utf-8"),
        ("# x y\n5e-1 -2.5e-01\n1 0", "utf-8"),
        ("Probes, 2024\r\n\r\nY;note;X\r\n-0,25;a;0,5\r\n;;\r\n0;;1\r\n", "utf-16"),
        ('"x"\t"y"\n"0,5"\t"\u22120,25"\n+1\t0\n', "utf-8-sig"),
        ("# y x\n-0.25,0.5\n0,1\n", "utf-8"),
        (",x,y\n0,0.5,-0.25\n1,1,0\n", "utf-8"),
    ],
)
def test_tables_as_people_save_them(text, encoding, ring, tmp_path):
    (tmp_path / "points.csv").write_bytes(text.encode(encoding))
    found = palmette.predict(ring, tmp_path / "points.csv")
    assert (found["x"].tolist(), found["y"].tolist()) == ([0.5, 1], [-0.25, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,abc\n1,2\n", "line 2, column 'y': 'abc'"),
        ("x,y\n1,2\n3,\n", "line 3, column 'y': an empty cell"),
        ("x,z\n1,2\n", "no column 'y'"),
        ("1,2,3\n", "3 columns and no header"),
        ("x\ty\n1,250\t2\n", "decimals or thousands"),
        ("x;y\n1,5;2.5\n", "one decimal mark"),
        ("x,y\n", "no rows"),
    ],
)
def test_bad_tables(text, message, ring, tmp_path):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        palmette.predict(ring, tmp_path / "points.csv")


def test_arrays_as_numpy_saves_them(ring, tmp_path):
    points = np.arange(6).reshape(3, 2)
    for array in (points, points.astype(">f4"), np.asfortranarray(points, "f2"), points.astype("u2")):
        np.save(tmp_path / "a.npy", array)
        assert palmette.predict(ring, tmp_path / "a.npy")["y"].tolist() == [1, 3, 5]
    np.savez_compressed(tmp_path / "a.npz", y=points[:, 1], x=points[:, 0])
    assert palmette.predict(ring, tmp_path / "a.npz")["y"].tolist() == [1, 3, 5]
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(ValueError, match="never unpickled"):
        palmette.predict(ring, tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"equation": "u_xx = ln(x)"}, "The natural logarithm is 'log'"),
        ({"equation": "u_xx = k", "constants": {"k": "data/k.csv"}}, "task.constants.k is the file 'data/k.csv'"),
    ],
)
def test_a_slip_gets_its_own_advice(task, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        solve(tmp_path, POISSON | task)
