"""Problems that have another solution than the one found, or none at all."""

import re

import numpy as np
import palmette
import pytest
from equations import train

TITRATION = {
    "fields": ["Na", "H"],
    "equation": ["30*Na_t = 0.08 - Na", "H + Na = 1e-14/H + 0.1*1.8e-5/(1.8e-5 + H)"],
    "initial": "Na = 0",
}
CRANK = {"fields": ["a", "x"], "equation": ["a_t = 1", "x^2 - 0.1*x*cos(a) + 0.05^2 = 0.2^2"], "initial": "a = 0"}


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ({"equation": "y_t = sqrt(2*9.81*y)", "initial": "y = 0"}, "lets it leave at any time"),
        ({"equation": "W_t = 0.3*W^(2/3) - 0.1*W", "initial": "W = 0"}, "lets it leave at any time"),
        (CRANK, "also has the root 0.[12]"),
        pytest.param(TITRATION, "H is negative", marks=pytest.mark.slow),
    ],
    ids=["a fall", "growth", "a crank", "a titration"],
)
def test_a_solution_that_is_unlikely_to_be_meant_is_not_solved(task, reason, tmp_path):
    done = train(tmp_path, {"domain": {"t": [0, 100]}} | task)
    assert done["solved"] is False and re.search(reason, done["verdict"])


@pytest.mark.parametrize(
    ("task", "exact"),
    [
        ({"equation": "y_t = y*(1 - y)/50", "initial": "y = 0"}, None),
        ({"equation": "y_t = -y^2", "initial": "y = -0.001"}, "1/(t - 1000)"),
        ({"equation": "y_t = sqrt(y)", "initial": "y = 1"}, "(1 + t/2)^2"),
        (CRANK | {"initial": ["a = 0", "x = -0.15"]}, None),
        (CRANK | {"equation": ["a_t = 0.01", "sin(x) = -0.1 - 0.2*a"]}, None),
    ],
    ids=["no seed", "negative by its start", "a root away from zero", "a chosen root", "an angle"],
)
def test_a_solution_that_the_problem_singles_out_is_solved(task, exact, tmp_path):
    done = train(tmp_path, {"domain": {"t": [0, 100]}} | task | ({"exact": exact} if exact else {}))
    assert done["solved"] and (not exact or done["error"] < 1e-6)


def test_the_straight_shape_of_a_buckled_column_is_not_solved(tmp_path):
    task = {"domain": {"s": [0, 1]}, "equation": "2*a_ss + 10*sin(a)"}
    done = train(tmp_path, task | {"boundary": ["a = 0 on s = 0", "a_s = 0 on s = 1"]})
    assert done["solved"] is False and "zero solves this" in done["verdict"]


@pytest.mark.slow
def test_a_backwater_curve_past_its_critical_depth_is_not_solved(tmp_path):
    task = {"equation": "h_x = (0.001 - 0.013^2*4/h^(10/3))/(1 - 4/(9.81*h^3))", "boundary": "h = 0.5 on x = 0"}
    assert train(tmp_path, task | {"domain": {"x": [0, 70]}})["solved"] is False


@pytest.mark.parametrize("noise", [{}, {"noise": 0.002}], ids=["estimated", "given"])
@pytest.mark.parametrize("order", [1, 2])
def test_measurements_must_agree_with_the_equations(order, noise, tmp_path):
    t = np.linspace(0, 3600, 2000)
    c = 1 / (1 + t / 600) + np.random.default_rng(0).normal(0, 0.002, t.shape)
    np.savetxt(table := tmp_path / "c.csv", np.c_[t, c], delimiter=",", header="t,c", comments="")
    task = {"domain": {"t": [0, 3600]}, "unknowns": {"k": 1e-3}, "equation": f"c_t = -k*c^{order}", "initial": "c = 1"}
    done = train(tmp_path, task | {"measurements": str(table)} | noise)
    assert done["solved"] is (order == 2) and ("misses the measurements" in done["verdict"]) is (order == 1)


def test_a_flux_on_the_whole_boundary_beside_values_is_refused(tmp_path):
    task = {"domain": {"x": [0, 0.2], "y": [0, 0.1]}, "equation": "laplace(T)"}
    with pytest.raises(ValueError, match=r"'T_n = 0' both hold at x = 0, .* takes one condition"):
        train(tmp_path, task | {"boundary": ["T = 293 on x = 0", "T = 313 on x = 0.2", "T_n = 0"]})


def test_the_critical_load_of_a_plate_is_found_among_its_close_neighbours(tmp_path):
    task = {"domain": {"x": [0, 1.5], "y": [0, 0.5]}, "unknowns": {"N": 1e5}, "boundary": ["w = 0", "laplace(w) = 0"]}
    done = train(tmp_path, task | {"equation": "2400*laplace(laplace(w)) + N*w_xx"})
    assert done["solved"] and done["metrics"]["unknowns.N"] == pytest.approx(4 * np.pi**2 * 2400 / 0.25, rel=1e-6)


@pytest.mark.slow
def test_a_beam_that_sheds_its_load_is_not_solved(tmp_path):
    stresses = {"sx": "(u_x + 0.3*v_y)/0.91", "sy": "(v_y + 0.3*u_x)/0.91", "txy": "(u_y + v_x)/2.6"}
    task = {
        "domain": {"x": [0, 1], "y": [-0.05, 0.05]},
        "fields": ["u", "v"],
        "constants": stresses,
        "equation": ["d(sx, x) + d(txy, y)", "d(txy, x) + d(sy, y) = 1"],
        "boundary": [
            "u = 0 on x = 0",
            "v = 0 on x = 0",
            "sx = 0 on x = 1",
            "txy = 0 on not x = 0",
            "sy = 0 on y = -0.05 or y = 0.05",
        ],
    }
    done = train(tmp_path, task | {"search": True}, train={"steps": 12})
    tip = palmette.predict(tmp_path / "run", [[1.0, 0.0]])["v"].item()
    assert abs(tip / -150 - 1) < 5 * done["error_estimate"] + 0.02  # Euler and Bernoulli's q L^4 / (8 E I).


def test_a_conductivity_that_jumps_outside_its_flux_gets_a_warning(tmp_path):
    task = {"domain": {"x": [0, 1]}, "equation": "where(x < 0.5, 1.4, 0.04)*T_xx", "boundary": "T = x"}
    with pytest.warns(UserWarning, match="keeps the slope continuous"):
        train(tmp_path, task)


@pytest.mark.parametrize("length", [8, 10, 14])
def test_a_steady_flow_is_the_one_that_a_gradual_load_reaches(length, tmp_path):
    """Free convection at a hot wall also has a solution with a reversed flow. Ostrach 1953 has these slopes."""
    task = {
        "domain": {"x": [0, length]},
        "equation": ["f_xxx + 3*f*f_xx - 2*f_x^2 + T = 0", "T_xx + 3*0.72*f*T_x = 0"],
        "boundary": ["f = 0 on x = 0", "f_x = 0", "T = 1 on x = 0", f"T = 0 on x = {length}"],
    }
    assert train(tmp_path, task)["solved"]
    at_wall = palmette.predict(tmp_path / "run", [[0.0]], evaluate=["f_xx", "T_x"])
    assert [at_wall["f_xx"].item(), at_wall["T_x"].item()] == pytest.approx([0.6760, -0.5046], abs=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switch", "ramp", "start", "end", "last"),
    [
        ("u_tt + 40*u + 2*sign(u_t) = 0", "u_tt + 40*u + 2*tanh(u_t/1e-4) = 0", ["u = 0.12", "u_t = 0"], 1, -0.02),
        ("1e3*u_t = where(u < 37, 100, 20) - u", "1e3*u_t = 60 - 40*tanh((u - 37)/1e-4) - u", "u = 0", 3600, 37),
    ],
    ids=["dry friction", "a thermostat"],
)
def test_a_solution_that_sticks_at_a_switch_is_named_and_the_advice_works(switch, ramp, start, end, last, tmp_path):
    task = {"domain": {"t": [0, end]}, "initial": start}
    done = train(tmp_path, task | {"equation": switch})
    assert not done["solved"] and "sticks at a switch" in done["verdict"]
    assert train(tmp_path, task | {"equation": ramp})["solved"]
    assert palmette.predict(tmp_path / "run", [[float(end)]])["u"].item() == pytest.approx(last, abs=1e-3)


def at(folder, point, formula):
    return palmette.predict(folder / "run", [[float(point)]], evaluate=formula)[formula].item()


FALKNER_SKAN = {
    "domain": {"x": [0, 10]},
    "equation": "f_xxx + f*f_xx - 0.1*(1 - f_x^2) = 0",
    "boundary": ["f = 0 on x = 0", "f_x = 0 on x = 0", "f_x = 1 on x = 10"],
}


def test_a_boundary_layer_stays_attached_and_the_verdict_names_its_rivals(tmp_path):
    done = train(tmp_path, FALKNER_SKAN)
    assert done["solved"] and "other solutions" in done["verdict"]
    assert at(tmp_path, 0, "f_xx") == pytest.approx(0.31927, abs=1e-4)  # Hartree 1937.


COLUMN = {"domain": {"x": [0, 1]}, "boundary": ["a = 0 on x = 0", "a_x = 0 on x = 1"]}


@pytest.mark.parametrize(
    ("side", "guess", "sign"), [(1e-4, "", 1), (-1e-4, "", -1), (0, "-2*x", -1), (1e-4, "-2*x", -1)]
)
def test_a_buckled_column_leans_with_its_load_or_its_guess(side, guess, sign, tmp_path):
    """At a load of K(m)^2, the elastica's tip has the angle 2 asin(sqrt(m)). K(1/2) is 1.854075."""
    task = COLUMN | {"equation": f"a_xx + 1.854075^2*sin(a) + {side}*cos(a) = 0"} | ({"guess": guess} if guess else {})
    assert train(tmp_path, task)["solved"] and at(tmp_path, 1, "a") == pytest.approx(sign * np.pi / 2, abs=1e-3)


def test_a_guess_chooses_a_root_and_needs_the_search(tmp_path):
    task = CRANK | {"domain": {"t": [0, 3]}, "guess": "x = 0.25"}
    assert train(tmp_path, task)["solved"] and at(tmp_path, 0, "x") == pytest.approx(0.25)
    with pytest.raises(ValueError, match="a network does not start from it"):
        train(tmp_path, task, train={"steps": 1})
    with pytest.raises(ValueError, match=r"task\.guess is not finite"):
        train(tmp_path, task | {"guess": "x = sqrt(t - 1)"})


def test_a_riccati_equation_is_solved_back_from_its_final_value(tmp_path):
    task = {"domain": {"t": [0, 10]}, "equation": "-P_t = 1 + 2*P - P^2", "final": "P = 0"}
    done = train(tmp_path, task | {"exact": "1/(sqrt(2)/tanh(sqrt(2)*(10 - t)) - 1)"})
    assert done["solved"] and done["error"] < 1e-8


@pytest.mark.parametrize(("outlet", "solved"), [("c = 13", False), ("c_x = 0", False), ("c = 100*exp(-2)", True)])
def test_a_condition_too_many_must_agree_with_the_others(outlet, solved, tmp_path):
    task = {"domain": {"x": [0, 5]}, "equation": "c_x = -0.4*c", "boundary": ["c = 100 on x = 0", f"{outlet} on x = 5"]}
    done = train(tmp_path, task)
    assert done["solved"] is solved and solved != ("take 1 condition, and there are 2" in done["verdict"])


@pytest.mark.parametrize(
    ("domain", "equation", "boundary", "guess", "frequency"),
    [
        ({"x": [0, 1]}, "p_xx + (2*pi*f/343)^2*p = 0", "p_x = 0", 100, 171.5),
        (
            {"x": [0, 2]},
            "1750*w_xxxx = 7.85*f^2*w",
            ["w_xx = 0", "w_xxx = 0"],
            55,
            4.730041**2 / 4 * (1750 / 7.85) ** 0.5,
        ),
        ({"x": [0, 0.02286], "y": [0, 0.01016]}, "laplace(H) + (2*pi*f/3e8)^2*H = 0", "H_n = 0", 6e9, 3e8 / 0.04572),
    ],
    ids=["a pipe", "a free beam", "a waveguide"],
)
def test_a_mode_at_rest_is_passed_over(domain, equation, boundary, guess, frequency, tmp_path):
    done = train(tmp_path, {"domain": domain, "equation": equation, "boundary": boundary, "unknowns": {"f": guess}})
    assert done["solved"] and done["metrics"]["unknowns.f"] == pytest.approx(frequency, rel=1e-5)
