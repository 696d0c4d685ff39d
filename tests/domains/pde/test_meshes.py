"""The problems that need a grid or a mesh: fronts, corners and jumps."""

import math
import shutil

import palmette
import pytest
from equations import LINE, SQUARE, STRIP, train
from safetensors.torch import load_file
from support import ROOT
from training import same_bits

FRONT = {
    "domain": STRIP,
    "constants": {"U": "(1 - tanh((x - 0.25 - t/2)/0.008))/2"},
    "equation": "u_t + u*u_x = 0.002*u_xx",
    "initial": "u = U",
    "boundary": ["u = U on x = 0", "u_n + u^2 = U_x + U^2 on x = 1"],
    "exact": "U",
}
CORNER = {
    "domain": {"x": [-1, 1], "y": [-1, 1]},
    "region": "domain - box(0, 1, -1, 0)",
    "constants": {"A": "atan2(-y, -x) + pi", "U": "(x^2 + y^2)^(1/3)*sin(2/3*where(A > 5.5, 0, A))"},
    "equation": "laplace(u) = 0",
    "boundary": "u = U",
    "exact": "U",
}
PROBLEMS = {
    "a front": FRONT,
    "a corner": CORNER | {"accuracy": 0.02},
    "two materials": {
        "domain": LINE,
        "equation": ["q = where(x < 0.37, 1, 10)*u_x", "q_x = 0"],
        "boundary": "u = x",
        "exact": "u = where(x < 0.37, x, 0.37 + (x - 0.37)/10)/0.433",
    },
    "a short wave": {
        "domain": SQUARE | {"t": [0, 2]},
        "periodic": ["y"],
        "constants": {"U": "cos(6*pi*x)*sin(8*pi*y)*cos(10*pi*t)"},
        "equation": "u_tt = laplace(u)",
        "initial": ["u = U", "u_t = 0"],
        "boundary": "u_n = 0",
        "exact": "U",
        "accuracy": 0.1,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_spline_solves_it_and_knows_that(name, tmp_path):
    done = train(tmp_path, PROBLEMS[name])
    assert done["solved"] and done["error"] < min(3e-3, 5 * done["error_estimate"])
    assert "spline" in load_file(tmp_path / "run" / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(("flux", "speed"), [("u^2/2", 1 / 2), ("u^4", 1)])
def test_a_shock_moves_at_its_speed_and_is_not_called_solved_too_soon(flux, speed, tmp_path):
    task = {"domain": {"x": [-1, 1], "t": [0, 0.5]}, "equation": f"u_t + d({flux}, x)", "search": True}
    task |= {"initial": "u = where(x < 0, 1, 0)", "boundary": "u = 1 on x = -1", "exact": f"where(x < {speed}*t, 1, 0)"}
    done = train(tmp_path, task, train={"steps": 7})
    assert not done["solved"] and done["error"] < min(0.15, 3 * done["error_estimate"])


NARROW = {
    "a layer of glue": (
        {
            "domain": {"x": [0, 0.1]},
            "equation": ["q = -where(abs(x - 0.043) < 1e-5, 0.2, 200)*T_x", "q_x = 0"],
            "boundary": "T = 100 - 800*x",
        },
        "q",
        [0.07],
        80 / (0.09998 / 200 + 2e-5 / 0.2),
    ),
    "a layer in a wall": (
        {
            "domain": {"x": [0, 0.1], "y": [0, 0.05]},
            "constants": {"k": "where(0.043 < x < 0.0432, 0.2, 200)"},
            "equation": ["p = -k*T_x", "q = -k*T_y", "p_x + q_y = 0"],
            "boundary": ["T = 100 - 800*x on x = 0 or x = 0.1", "q = 0 on y = 0 or y = 0.05"],
        },
        "p",
        [0.07, 0.01],
        80 / (0.0998 / 200 + 2e-4 / 0.2),
    ),
    "a load on a part of a beam": (
        {"domain": {"x": [0, 10]}, "equation": "2e7*w_xxxx = where(4.5 < x < 5.5, 1e4, 0)", "boundary": ["w", "w_xx"]},
        "w",
        [5],
        1e4 * (8000 - 40 + 1) / (384 * 2e7),
    ),
    "a flash": (
        {
            "domain": {"x": [0, 0.05], "t": [0, 600]},
            "equation": "T_t = 1e-5*T_xx",
            "initial": "T = 20",
            "boundary": ["40*T_n = where(100 < t < 100.1, 5e7, 0) on x = 0", "T_n = 0 on x = 0.05"],
            "accuracy": 0.1,
        },
        "T",
        [0.02, 600],
        45,
    ),
    "a thin bracket": (
        {
            "domain": SQUARE,
            "region": "box(0, 1, 0, 0.01) + box(0, 0.01, 0, 1)",
            "equation": "u = abs(x - y)",
            "accuracy": 0.1,
        },
        "u",
        [0.5, 0.005],
        0.495,
    ),
    "a pinned value": (
        {"domain": SQUARE, "equation": "laplace(u) = sign(x - 0.5)", "boundary": "u_n = 0", "measurements": "pin"},
        "u",
        [1, 0.3],
        -1 / 8,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NARROW)
def test_what_falls_between_the_points_is_found(name, tmp_path):
    task, field, point, value = NARROW[name]
    (tmp_path / "pin").write_text("x,y,u\n0.5,0.5,0\n")
    assert train(tmp_path, task | {key: tmp_path / "pin" for key in task if key == "measurements"})["solved"]
    assert palmette.predict(tmp_path / "run", [point])[field].item() == pytest.approx(value, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"boundary": ["u = 1 on x = 0 and abs(y - 0.37) < 0.004", "u_n = 0 on x > 0 or abs(y - 0.37) >= 0.004"]},
        {"initial": "u = 1 + 1e5*exp(-((x - 0.43)^2 + (y - 0.57)^2)/0.003^2)"},
    ],
    ids=["a patch", "a spot"],
)
def test_what_no_grid_shows_is_not_called_solved(change, tmp_path):
    task = {"domain": SQUARE | {"t": [0, 1]}, "equation": "u_t = laplace(u)/1000", "initial": "u", "boundary": "u_n"}
    assert train(tmp_path, task | change | {"search": True}, train={"steps": 7})["solved"] is False


@pytest.mark.slow
def test_meshes_do_not_hide_a_contradiction(tmp_path):
    task = {"domain": LINE, "equation": "u_xx = 0", "boundary": ["u = x", "u_x = 2 on x = 0"], "search": True}
    assert train(tmp_path, task, train={"steps": 30})["solved"] is False


def test_a_search_that_was_cut_short_on_a_grid_resumes_to_the_same_verdict(tmp_path):
    first = train(tmp_path, FRONT | {"search": True}, train={"steps": 8})
    assert "spline" in load_file(tmp_path / "run" / "model.safetensors")
    whole = shutil.copytree(tmp_path / "run", tmp_path / "whole")
    assert train(tmp_path, {}, resume=True)["verdict"] == first["verdict"] and same_bits(whole, tmp_path / "run")


def test_a_stored_spline():
    """It is that of the two materials."""
    found = palmette.predict(ROOT / "tests" / "fixtures" / "fields-v2" / "spline", [[0.2]])
    assert [found["u"].item(), found["q"].item()] == pytest.approx([0.2 / 0.433, 1 / 0.433], rel=1e-2)


def test_a_stored_table_and_mesh():
    """The equation is k u_xx = 2 k for the table's k = 1 + x, on a plate whose hole is at (0.7, 0.5)."""
    run = ROOT / "tests" / "fixtures" / "fields-v2" / "attached"
    found = palmette.predict(run, [[1.5, 0.2]], evaluate=["k", "u_x"])
    assert [found[name].item() for name in ("u", "k", "u_x")] == pytest.approx([2.25, 2.5, 3], abs=1e-6)
    assert palmette.predict(run, grid=3, at={"x": 0.7})["u"].isnan().tolist() == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("k", ["(1 - 0.4*u)", "k"], ids=["formula", "table"])
def test_a_step_at_the_face_of_a_slab_whose_properties_vary(k, tmp_path):
    """With k and the heat capacity both in proportion to 1 - 0.4 u, u - 0.2 u^2 solves the linear equation."""
    task = {"domain": {"x": [0, 1], "t": [0, 1]}, "equation": f"(1 - 0.4*u)*u_t = d({k}*u_x, x)"}
    (tmp_path / "k.csv").write_text("u,k\n0,1\n0.25,0.9\n0.5,0.8\n1,0.6\n1.25,0.5\n")
    task |= {"tables": {"k": tmp_path / "k.csv"}} if k == "k" else {}
    done = train(tmp_path, task | {"initial": "u = 0", "boundary": ["u = 1 on x = 0", "u_x = 0 on x = 1"]})
    u = palmette.predict(tmp_path / "run", [[1, 0.5]])["u"].item()
    assert done["solved"] and u - 0.2 * u * u == pytest.approx(
        0.8 * (1 - 4 / math.pi * math.exp(-(math.pi**2) / 8)), rel=1e-3
    )
