"""What `train` says of a solution's error, the means that it chooses, and the problems that it refuses."""

import json
import math
import shutil

import numpy as np
import palmette
import pytest
import torch
from equations import HEAT, LINE, PLATE, SQUARE, STRIP, train
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT, result, run
from training import checkpoints, same_bits

LOGISTIC = {
    "domain": {"t": [0, 20]},
    "equation": "u_t = u*(1 - u)",
    "initial": "u = 0.001",
    "exact": "1/(1 + 999*exp(-t))",
}
BEAM = {
    "domain": {"x": [0, 3]},
    "constants": {"E": 7e10, "I": 2e-6, "q": 300, "L": 3},
    "equation": "E*I*w_xxxx = q",
    "boundary": ["w = 0", "w_xx = 0"],
    "exact": "q*x*(L^3 - 2*L*x^2 + x^3)/(24*E*I)",
}
SLAB = {
    "domain": {"x": [0, 0.02], "t": [0, 600]},
    "constants": {"a": 1.2e-7, "L": 0.02},
    "equation": "T_t = a*T_xx",
    "initial": "T = 293 + 5*sin(pi*x/L)",
    "boundary": "T = 293",
    "exact": "293 + 5*sin(pi*x/L)*exp(-a*pi^2/L^2*t)",
}
CONVECTION = {
    "domain": STRIP,
    "periodic": ["x"],
    "equation": "u_t + 8*u_x",
    "initial": "u = sin(2*pi*x)",
    "exact": "sin(2*pi*(x - 8*t))",
}
LAYER = {"domain": LINE, "equation": "u_x = u_xx/500", "boundary": "u = x", "exact": "exp(500*(x - 1))"}
PULSE = {
    "domain": {"t": [0, 100]},
    "equation": "u_t = exp(-((t - 37.3)/0.02)^2)",
    "initial": "u = 0.01",
    "exact": "0.01 + 0.01*sqrt(pi)*(1 + erf((t - 37.3)/0.02))",
}
FIVE = [f"x{i}" for i in range(1, 6)]
HARD = {
    "growth from a seed": LOGISTIC,
    "a beam in SI units": BEAM,
    "a slab in SI units": SLAB,
    "many periods": CONVECTION,
    "a boundary layer": LAYER,
    "a narrow pulse": PULSE,
    "a switch": {
        "domain": {"t": [0, 1e-3]},
        "equation": "1e-4*q_t + q = where(t > 2e-4, 5e-7, 0)",
        "initial": "q = 0",
        "exact": "where(t > 2e-4, 5e-7*(1 - exp(-(t - 2e-4)/1e-4)), 0)",
    },
    "long names": {
        "domain": {"r": [1, 2], "theta": [0, "2*pi"]},
        "periodic": ["theta"],
        "equation": "u_rr + u_r/r + u_thetatheta/r^2",
        "boundary": "u = cos(2*theta)/r^2",
        "exact": "cos(2*theta)/r^2",
    },
    "an axis without a condition": {
        "domain": {"r": [0, 1], "t": [0, 1]},
        "equation": "u_t = u_rr + u_r/r",
        "initial": "u = r^2",
        "boundary": "u = 1 + 4*t on r = 1",
        "exact": "r^2 + 4*t",
    },
    "the poles of a sphere": {
        "domain": {"theta": [0, "pi"], "t": [0, 1]},
        "equation": "sin(theta)*u_t = d(sin(theta)*u_theta, theta)",
        "initial": "u = cos(theta)",
        "exact": "cos(theta)*exp(-2*t)",
    },
    "an orbit": {
        "domain": {"t": [0, 20]},
        "equation": ["x_tt = -x/(x^2 + y^2)^1.5", "y_tt = -y/(x^2 + y^2)^1.5"],
        "initial": ["x = 1", "y", "x_t", "y_t = 1"],
        "exact": ["x = cos(t)", "y = sin(t)"],
    },
    "growth along x": {
        "domain": {"x": [0, 12]},
        "equation": "u_x = u",
        "boundary": "u = 1 on x = 0",
        "exact": "exp(x)",
    },
    "a parameter": {
        "domain": LINE,
        "parameters": {"k": [1, 2]},
        "equation": "k*laplace(u) = -1",
        "boundary": "u = 0",
        "exact": "x*(1 - x)/(2*k)",
    },
    "five coordinates": {
        "domain": {name: [0, 1] for name in FIVE},
        "constants": {"U": "x1*x2 + x3^2 + x4*x5"},
        "equation": "laplace(u) = 2",
        "boundary": "u = U",
        "exact": "U",
    },
    "a plate that only radiates": {
        "domain": {"x": [0, 0.01]},
        "equation": "T_xx = 0",
        "boundary": ["-15*T_x = 1361 on x = 0", "-15*T_x = 5e-8*T^4 on x = 0.01"],
        "exact": "(1361/5e-8)^0.25 + 1361/15*(0.01 - x)",
    },
    "a wire that only radiates": {
        "domain": {"r": [0, 1e-3]},
        "equation": "100*(T_rr + T_r/r) + 1e8 = 0",
        "boundary": ["T_r = 0 on r = 0", "-100*T_r = 2e-8*(T^4 - 300^4) on r = 1e-3"],
        "exact": "(5e4/2e-8 + 300^4)^0.25 + 2.5e5*(1e-6 - r^2)",
    },
    "a field that is zero": {
        "domain": {"x": [0, 2], "y": [0, 1]},
        "equation": ["u*u_x + v*u_y + p_x = laplace(u)/10", "u*v_x + v*v_y + p_y = laplace(v)/10", "u_x + v_y"],
        "boundary": ["u = 4*y*(1 - y)", "v = 0 on x < 2", "p = 0 on x = 2"],
        "exact": ["u = 4*y*(1 - y)", "p = 0.8*(2 - x)"],
    },
}


def config_of(folder, task):
    lines = [f"task.{key} = {json.dumps(value)}" for key, value in task.items() if not isinstance(value, dict)]
    tables = {key: value for key, value in task.items() if isinstance(value, dict)}
    lines += [f"task.{key}.{name} = {json.dumps(x)}" for key, table in tables.items() for name, x in table.items()]
    (folder / "run.toml").write_text("\n".join(['task.kind = "pde"', *lines]))
    return folder / "run.toml"


@pytest.mark.parametrize("name", HARD)
def test_a_search_solves_it_and_knows_that(name, tmp_path):
    done = train(tmp_path, HARD[name])
    assert done["solved"] and done["stop_reason"] == "solved"
    assert done["error"] < min(1e-6, 10 * done["error_estimate"] + 1e-13) and done["error_estimate"] < 1e-5


def test_stiff_kinetics_agree_with_a_classical_solver(tmp_path):
    """Robertson's problem, whose values at t = 40 SciPy's LSODA gives too."""
    equations = ["a_t = 1e4*b*c - 0.04*a", "b_t = 0.04*a - 1e4*b*c - 3e7*b^2", "c_t = 3e7*b^2"]
    assert train(tmp_path, {"domain": {"t": [0, 1e4]}, "equation": equations, "initial": ["a = 1", "b", "c"]})["solved"]
    found = palmette.predict(tmp_path / "run", [[40]])
    assert [found[name].item() for name in "abc"] == pytest.approx(
        [0.7158270687, 9.185534765e-6, 0.2841637457], rel=1e-8
    )


@pytest.mark.parametrize(
    ("task", "steps", "solved"),
    [(LOGISTIC, 60, False), (BEAM, 2, False), (BEAM, 40, True), (SLAB, 10, True), (CONVECTION, 10, False)],
)
def test_a_networks_error_is_estimated_within_a_factor_of_four(task, steps, solved, tmp_path):
    done = train(tmp_path, task | {"points": 256}, train={"steps": steps}, model={"layers": 2})
    assert done["solved"] == solved and 0.25 < done["error_estimate"] / done["error"] < 4


def test_a_low_loss_is_not_taken_for_a_solution(tmp_path):
    done = run("train", config_of(tmp_path, LOGISTIC), "-o", tmp_path / "run", "--set", "train.steps=60")
    assert done.returncode == 1 and done.stdout.startswith("Not solved: the relative error of u is about")
    page = (tmp_path / "run" / "report.html").read_text()
    assert page.index("Not solved") < page.index("<table") and (tmp_path / "run" / "model.safetensors").exists()
    quiet = result("train", tmp_path / "run.toml", "-o", tmp_path / "run", "--resume", "--set", "task.accuracy=0")
    assert "solved" not in quiet and quiet["error"] > 0.9


def test_units_do_not_matter_to_a_network(tmp_path):
    twin = {"domain": LINE, "equation": "w_xxxx = 24", "boundary": BEAM["boundary"], "exact": "x*(1 - 2*x^2 + x^3)"}
    scaled, physical = (train(tmp_path, task, train={"steps": 100})["error"] for task in (twin, BEAM))
    assert physical < 10 * scaled < 1e-4
    middle = palmette.predict(tmp_path / "run", [[1.5]])["w"].item()
    assert middle == pytest.approx(5 * 300 * 3**4 / (384 * 7e10 * 2e-6), rel=1e-4)
    assert train(tmp_path, BEAM | {"scale": False}, train={"steps": 100})["error"] > 100 * physical


def test_a_flow_of_unit_size_is_left_as_it_is(tmp_path):
    """Only u has a source, so the sizes of v and p follow from it."""
    cavity = HARD["a field that is zero"] | {"domain": LINE | {"y": [0, 1]}, "exact": "", "points": 16, "accuracy": 0}
    train(tmp_path, cavity | {"boundary": ["u = 4*x*(1 - x)*y", "v = 0"]}, train={"steps": 1}, model={"layers": 1})
    assert load_file(tmp_path / "run" / "model.safetensors")["outputs.scale"].tolist() == [1, 1, 1]


def test_units_do_not_matter_to_an_operator(tmp_path):
    inputs, x = np.random.default_rng(0).normal(size=(64, 3)), np.linspace(0, 1, 12)
    errors = []
    for centre, size in ((0, 1), (300, 1e-2), (0, 1e7)):
        np.savez(tmp_path / "f.npz", inputs=inputs, locations=x, outputs=centre + size * inputs @ np.vander(x, 3).T)
        done = train(
            tmp_path, {"kind": "operator", "inputs": tmp_path / "f.npz"}, train={"steps": 100}, model={"width": 8}
        )
        found = palmette.predict(tmp_path / "run", x[:, None], inputs=inputs[:8])["u"].view(8, -1).numpy()
        errors.append(np.std((found - centre) / size - inputs[:8] @ np.vander(x, 3).T))
        assert "solved" not in done
    assert max(errors) < min(0.1, 3 * errors[0])


@pytest.mark.parametrize(("guess", "value"), [(8, math.pi**2), (35, 4 * math.pi**2)])
def test_an_eigenvalue_near_the_guess(guess, value, tmp_path):
    task = {"domain": LINE, "unknowns": {"k": guess}, "equation": "-u_xx = k*u", "boundary": "u = 0"}
    done = train(tmp_path, task | {"exact": f"sin({value**0.5}*x)"})
    assert done["solved"] and done["error"] < 1e-8 and done["metrics"]["unknowns.k"] == pytest.approx(value, rel=1e-9)


def test_a_diode_charges_its_capacitor(tmp_path):
    """At v = 0 the exponential is 1e83, which is no guide to v's size. The value is that of SciPy's Radau."""
    equation = "1e-4*v_t = 1e-12*(exp((5*sin(2*pi*50*t) - v)/0.026) - 1) - v/1000"
    assert train(tmp_path, {"domain": {"t": [0, 0.01]}, "equation": equation, "initial": "v = 0"})["solved"]
    assert palmette.predict(tmp_path / "run", [[0.01]])["v"].item() == pytest.approx(4.208264, rel=1e-5)


def test_uptake_stays_on_its_side_of_the_pole(tmp_path):
    """Oxygen runs out inside, so the flux at the surface follows from the first integral."""
    task = {"domain": {"x": [0, 1e-3]}, "equation": "2e-9*c_xx = 0.01*c/(0.001 + c)"}
    assert train(tmp_path, task | {"boundary": ["c_x = 0 on x = 0", "c = 0.2 on x = 1e-3"]})["solved"]
    inner, near, surface = palmette.predict(tmp_path / "run", [[0], [1e-3 - 1e-8], [1e-3]])["c"].tolist()
    assert abs(inner) < 1e-4
    assert (surface - near) / 1e-8 == pytest.approx((1e7 * (0.2 - 0.001 * math.log(201))) ** 0.5, rel=1e-2)


@pytest.mark.parametrize("times", [[1.0], [1.0, 3, 6]])
def test_given_noise_counts_although_few_measurements_fit_exactly(times, tmp_path):
    t = np.array(times)
    np.savetxt(tmp_path / "m.csv", np.c_[t, 10 * np.exp(-0.3 * t)], delimiter=",", header="t,c", comments="")
    task = {"domain": {"t": [0, 6]}, "unknowns": {"k": 0.1}, "equation": "c_t = -k*c", "initial": "c = 10"}
    done = train(tmp_path, task | {"measurements": tmp_path / "m.csv", "noise": "c = 0.5"})
    assert not done["solved"] and done["metrics"]["unknowns.k"] == pytest.approx(0.3, rel=1e-4)
    assert done["metrics"]["error_bars.k"] == pytest.approx(0.5 / np.linalg.norm(10 * t * np.exp(-0.3 * t)), rel=0.3)


def test_an_error_bar_is_that_of_least_squares(tmp_path):
    """With u = exp(-k t), the standard error of k is the noise over |du/dk|."""
    t = np.linspace(0.01, 2, 200)
    measured = np.exp(-1.5 * t) + 0.01 * np.random.default_rng(1).normal(size=200)
    np.savetxt(tmp_path / "m.csv", np.c_[t, measured], delimiter=",", header="t,u", comments="")
    task = {"domain": {"t": [0, 2]}, "unknowns": {"k": 1}, "equation": "u_t = -k*u", "initial": "u = 1"}
    found = train(tmp_path, task | {"measurements": tmp_path / "m.csv"})["metrics"]
    expected = 0.01 / np.linalg.norm(t * np.exp(-1.5 * t))
    assert found["error_bars.k"] == pytest.approx(expected, rel=0.3) and abs(found["unknowns.k"] - 1.5) < 3 * expected


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ({"domain": {"t": [0, 2]}, "equation": "u_t = u^2", "initial": "u = 1"}, "u grows without bound near t = 1"),
        ({"domain": LINE, "unknowns": {"k": 2}, "equation": "k*u_xx = -1", "boundary": "u = 0"}, "do not determine"),
        ({"domain": LINE, "equation": "u_x = 1", "boundary": "u = 1.1*x"}, "the relative error of u"),
    ],
    ids=["a blow-up", "a free unknown", "a contradiction"],
)
def test_what_has_no_single_solution_is_not_called_solved(task, reason, tmp_path):
    done = train(tmp_path, task, **({"train": {"steps": 40}} if "1.1" in str(task) else {}))
    assert done["solved"] is False and reason in done["verdict"]


def test_a_solution_that_blows_up_is_kept_as_far_as_it_exists(tmp_path):
    train(tmp_path, {"domain": {"t": [0, 2]}, "equation": "u_t = u^2", "initial": "u = 1"})
    assert palmette.predict(tmp_path / "run", [[0.5], [0.999]])["u"].tolist() == pytest.approx([2, 1000], rel=1e-6)


STEADY = {"domain": LINE, "equation": "u_xx = 1", "boundary": "u = 0"}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (HEAT | {"equation": "u_tt = u_xx"}, "do not determine u"),
        (STEADY | {"boundary": "u_n = 0"}, "do not determine u"),
        (STEADY | {"unknowns": {"q": 0}, "equation": "u_xx = -q"}, "do not determine q"),
        (
            STEADY
            | {"domain": LINE | {"k": [1, 2]}, "equation": "laplace(u) = k", "boundary": "u = 0 on x = 0 or x = 1"},
            "task.parameters",
        ),
        (
            PLATE | {"region": "domain - ball(0.5, 0.5, 0.1)", "boundary": "u = 0 on domain"},
            "no condition at x = 0.[456]",
        ),
        (HEAT | {"boundary": "u = 0 on x = 0"}, "no condition at x = 1"),
        (HEAT | {"equation": "u_t + u_x", "boundary": "u = 0 on x = 1"}, "no condition at x = 0"),
        (STEADY | {"domain": {"x": [0, 3.14159]}, "boundary": "u = 0 on x = 0 or x = pi"}, "is not on the boundary"),
        (STEADY | {"equation": "d((2 + abs(x - 0.5)/(x - 0.5))*u_x, x)"}, "would miss the jump"),
        (STEADY | {"equation": "d((1 + min(max(1e9*(x - 0.5), 0), 1))*u_x, x)"}, "would miss the jump"),
        (STEADY | {"equation": "u_xx = d(abs(x - 0.5), x, x)"}, "would miss the jump"),
        (STEADY | {"domain": LINE | {"y": [0, 1]}, "region": "box(0, 0.5, 0, 1)", "periodic": "x"}, "not its twin"),
        (STEADY | {"domain": {f"x{i}": [0, 1] for i in range(11)}}, "more than 10 coordinates"),
    ],
)
def test_an_ill_posed_problem_is_refused_before_training(task, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, task)
    assert not (tmp_path / "run").exists()


def test_a_search_that_its_budget_ended_keeps_its_model_on_resuming(tmp_path):
    task = STEADY | {"unknowns": {"k": 2}, "equation": "k*u_xx = -1", "search": True}
    first = train(tmp_path, task, train={"steps": 20})
    whole = shutil.copytree(tmp_path / "run", tmp_path / "whole")
    assert train(tmp_path, {}, resume=True)["verdict"] == first["verdict"] and same_bits(whole, tmp_path / "run")
    with pytest.raises(ValueError, match=r"depends on task\.accuracy"):
        train(tmp_path, {"accuracy": 1e-8}, resume=True)


def test_a_kink_is_no_jump(tmp_path):
    task = STEADY | {"equation": "d((1 + abs(x - 0.5))*u_x, x)", "boundary": "u = x"}
    exact = "0.5 + sign(x - 0.5)*log(1 + abs(x - 0.5))/log(1.5)/2"
    assert train(tmp_path, task | {"exact": exact}, train={"steps": 40})["error"] < 1e-2


def test_a_search_resumes_to_the_same_model(tmp_path):
    """This one takes series, and then a network."""
    task = {"domain": LINE, "unknowns": {"k": 2}, "equation": "k*u_xx = -1", "boundary": "u = 0", "points": 32}
    train(tmp_path, task, train={"checkpoint_every": 100, "keep_checkpoints": 9})
    whole = shutil.copytree(tmp_path / "run", tmp_path / "whole")
    for later in checkpoints(tmp_path / "run")[1:]:
        later.unlink()
    (tmp_path / "run" / "model.safetensors").unlink()
    assert train(tmp_path, {}, resume=True)["solved"] is False and same_bits(whole, tmp_path / "run")


@pytest.mark.slow
def test_several_ranks_share_one_network(tmp_path):
    done = result("train", config_of(tmp_path, BEAM), "-o", tmp_path / "run", "--ranks", 2)
    assert done["solved"] and done["metrics"]["ranks"] == 2 and done["parameters"] == 471


@pytest.mark.parametrize("model", ["series", "network"])
def test_a_stored_model_of_version_2(model):
    points = [[0.005, 100], [0.01, 550]]
    found = palmette.predict(ROOT / "tests" / "fixtures" / "fields-v2" / model, points, evaluate=["T_t - a*T_xx"])
    expected = [293 + 5 * math.sin(50 * math.pi * x) * math.exp(-3e-4 * math.pi**2 * t) for x, t in points]
    assert found["T"].tolist() == pytest.approx(expected, abs=1e-3) and found["T_t - a*T_xx"].abs().max() < 1e-4


def test_a_damaged_series_is_refused(tmp_path):
    source = ROOT / "tests" / "fixtures" / "fields-v2" / "series" / "model.safetensors"
    with safe_open(source, "pt") as file:
        tensors, metadata = load_file(source), file.metadata()
    huge = torch.cat([tensors["series"][:2], torch.tensor([1e12]), tensors["series"][3:]])
    for series in (tensors["series"][:-1], huge):
        save_file(tensors | {"series": series}, tmp_path / "model.safetensors", metadata)
        with pytest.raises(ValueError, match=r"does not fit|damaged"):
            palmette.predict(tmp_path, grid=3)


WARM_BAR = {"domain": {"x": [0, 0.1], "t": [0, 100]}, "equation": "T_t = 1e-5*T_xx", "boundary": "T = 300"}


@pytest.mark.parametrize(("rate", "solved"), [("0", False), ("-0.05*pi^2*sin(pi*x/0.1)", True)])
def test_an_initial_rate_that_the_equation_already_gives(rate, solved, tmp_path):
    done = train(tmp_path, WARM_BAR | {"initial": ["T = 300 + 50*sin(pi*x/0.1)", f"T_t = {rate}"]})
    assert done["solved"] == solved and ("take 1 condition in time" in done["verdict"]) != solved


@pytest.mark.parametrize(("value", "solved"), [("0.55", False), ("exp(-0.5)", True)])
def test_a_value_where_a_flow_leaves(value, solved, tmp_path):
    task = {"domain": {"x": [0, 10], "t": [0, 20]}, "equation": "C_t + C_x = -0.05*C", "initial": "C = exp(-0.05*x)"}
    done = train(tmp_path, task | {"boundary": ["C = 1 on x = 0", f"C = {value} on x = 10"]})
    assert done["solved"] == solved and ("at x = 10," in done["verdict"]) != solved


SLOWING = {"domain": STRIP | {"t": [0, 2]}, "equation": "u_t + u*u_x = 0", "initial": "u = 1"}
TWO_FLOWS = {"domain": STRIP, "equation": ["a_t + a_x = 0", "b_t - b_x = 0"], "initial": ["a = 1 + x", "b = 1 + x"]}
ON_A_DISC = {
    "domain": SQUARE | STRIP,
    "region": "ball(0.5, 0.5, 0.5)",
    "equation": "u_t + u_x = 0",
    "initial": "u = 1 + x",
}


@pytest.mark.parametrize(
    ("task", "needed", "spare"),
    [
        (SLOWING, ["u = 1 - 0.3*tanh(2*t)^2 on x = 0"], "u = 1 on x = 1"),
        (TWO_FLOWS, ["a = 1 - t on x = 0", "b = 2 + t on x = 1"], "a = 2 - t + 0.2*t^2 on x = 1"),
        (ON_A_DISC, ["u = 1 + x - t on n_x < 0"], "u = 1 + x on n_x > 0.8"),
    ],
    ids=["nonlinear", "a system", "on a disc"],
)
def test_a_condition_where_any_flow_leaves(task, needed, spare, tmp_path):
    budget = {"task": {"kind": "pde", "search": True} | task | {"boundary": [*needed, spare]}, "train": {"steps": 8}}
    done = palmette.train(None, tmp_path / "spare", settings=budget)
    assert not done["solved"] and "only by a jump" in done["verdict"]
    assert train(tmp_path, task | {"boundary": needed})["solved"]


def test_one_field_with_two_equations(tmp_path):
    task = {"domain": {"x": [0, 1], "t": [0, 1]}, "equation": ["u_x = t", "u_t = x"], "initial": "u = 0"}
    assert train(tmp_path, task | {"boundary": "u = 0 on x = 0", "exact": "x*t"})["error"] < 1e-8


def test_the_point_kinetics_of_a_reactor(tmp_path):
    rates, start = torch.tensor([[-225, 0.08], [325, -0.08]], dtype=torch.float64), [1, 4062.5]
    task = {"domain": {"t": [0, 60]}, "equation": ["n_t = -225*n + 0.08*C", "C_t = 325*n - 0.08*C"]}
    assert train(tmp_path, task | {"initial": ["n = 1", "C = 4062.5"]})["solved"]
    expected = (60 * rates).matrix_exp() @ torch.tensor(start, dtype=torch.float64)
    assert palmette.predict(tmp_path / "run", [[60]])["n"].item() == pytest.approx(expected[0].item(), rel=1e-6)
