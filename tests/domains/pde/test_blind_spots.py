"""Solutions that could be far off although their residuals are small wherever they were looked at."""

import math

import numpy as np
import palmette
import pytest
from equations import HEAT, LINE, PLATE, train

DISC = "(x - 0.43)^2 + (y - 0.57)^2"
SPIKES = {
    "a disc": f"where({DISC} < 1e-6, 1e5, 0)",
    "a peak": f"1e6*exp(-({DISC})/1e-7)",
    "a crossing": "where(0.429 < x < 0.431, 1e5, 0)*where(0.569 < y < 0.571, pi/4, 0)",
    "a ridge": "where(abs(x - y - 0.1) < 1e-6, 1e6, 0)",
}


@pytest.mark.parametrize("name", SPIKES)
def test_a_series_that_misses_a_spike_is_not_called_solved(name, tmp_path):
    task = PLATE | {"equation": f"-laplace(u) = 1 + {SPIKES[name]}", "boundary": "u = (x*(1 - x) + y*(1 - y))/4"}
    assert train(tmp_path, task | {"search": True}, train={"steps": 1})["solved"] is False


@pytest.mark.slow
def test_a_small_heater_is_solved_as_greens_function_has_it(tmp_path):
    """Its power is pi/10. The sum over n is the square's Green's function at (0.5, 0.3)."""
    assert train(tmp_path, PLATE | {"equation": f"-laplace(u) = {SPIKES['a peak']}"})["solved"]
    k = math.pi * np.arange(1, 60)
    green = (2 * np.sin(0.43 * k) * np.sin(0.5 * k) * np.sinh(0.3 * k) * np.sinh(0.43 * k) / (k * np.sinh(k))).sum()
    assert palmette.predict(tmp_path / "run", [[0.5, 0.3]])["u"].item() == pytest.approx(green * math.pi / 10, rel=1e-3)


def test_each_of_many_short_pulses_counts(tmp_path):
    task = {"domain": {"t": [0, 30]}, "equation": "u_t = 1e6*exp(-1e12*sin(t + 0.3)^2)", "initial": "u = 1"}
    assert train(tmp_path, task)["solved"]
    assert palmette.predict(tmp_path / "run", [[30]])["u"].item() == pytest.approx(1 + 9 * math.pi**0.5, rel=1e-6)


HEATED = {"domain": {"t": [0, 1000]}, "initial": "u = 0"}


@pytest.mark.parametrize(
    ("task", "time", "value"),
    [
        (HEATED | {"equation": "(2000 + where(27.9 < u < 28.1, 1e6, 0))*u_t = 400"}, 650, 30),
        (HEATED | {"equation": "(2000 + 1e7*exp(-((u - 28)/0.02)^2)/sqrt(pi))*u_t = 400"}, 650, 30),
        (HEATED | {"equation": "u_t = where(50 < u < 50.01, 0.0005, 1)"}, 80, 60.01),
        ({"domain": {"t": [0, 20]}, "equation": "u_t = (t - 10)*u", "initial": "u = 1"}, 20, 1),
        (
            {
                "domain": {"t": [0, 200]},
                "equation": "u_t = u*(0.5 - u/2 - where(t < 30, 1.8, 0))",
                "initial": "u = 0.1",
            },
            200,
            1,
        ),
    ],
    ids=["a latent heat", "a smooth one", "a dead band", "a decay and a growth", "a cull"],
)
def test_what_the_fields_own_values_hide_is_solved(task, time, value, tmp_path):
    assert train(tmp_path, task)["solved"]
    assert palmette.predict(tmp_path / "run", [[time]])["u"].item() == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("distance", ["(a - 2*b + 7.4*(a - 3.7))^2", "(a - 3.7)^2*44.56 + (b - 1.85)^2*40.8"])
def test_a_peak_that_two_fields_make_between_them_counts(distance, tmp_path):
    """Both distances are 7.4 |t - 3.7|."""
    equations = ["a_t = 1", "b_t = 0.5", f"q_t = 7400*exp(-1e6*({distance}))"]
    assert train(tmp_path, {"domain": {"t": [0, 10]}, "equation": equations, "initial": ["a", "b", "q = 1"]})["solved"]
    assert palmette.predict(tmp_path / "run", [[10]])["q"].item() == pytest.approx(1 + math.pi**0.5, rel=1e-5)


@pytest.mark.parametrize(
    "pulse", ["1e5*(tanh((a - b - 1.85)/1e-6) - tanh((a - b - 1.85001)/1e-6))", "2e5*(a > 3.7)*(b < 1.85001)"]
)
def test_a_pulse_that_two_steps_make_counts(pulse, tmp_path):
    task = {
        "domain": {"t": [0, 10]},
        "equation": ["a_t = 1", "b_t = 0.5", f"q_t = {pulse}"],
        "initial": ["a", "b", "q = 1"],
    }
    if train(tmp_path, task | {"search": True}, train={"steps": 30})["solved"]:
        assert palmette.predict(tmp_path / "run", [[10]])["q"].item() == pytest.approx(5, rel=0.03)


def test_a_band_between_the_values_of_two_walls_is_not_passed(tmp_path):
    wall = "T_n = where(273 < T < 277, 12, 10)*(where(x < 0.1, 293, 253) - T)"
    assert train(tmp_path, {"domain": {"x": [0, 0.2]}, "equation": "T_xx = 0", "boundary": wall})["solved"]


RAMP = {"domain": LINE | {"t": [0, 10]}, "equation": ["u_t = u_xx", "s_t = 1"], "initial": ["u = 1", "s = 0"]}


@pytest.mark.parametrize(
    "flux",
    [
        "1e6*exp(-((s - 0.5*t - 1.85)/5e-7)^2)",
        "1e6*exp(-((s - 0.5*t + 1.85*n_x)/5e-7)^2)",
        "1e6*exp(-2e12*((s + 3.7*n_x)^2/4 + (t - 3.7)^2/4))",
        "where(1.85 < s - 0.5*t < 1.85 + sqrt(pi)*5e-7, 1e6, 0)",
        "5e4*(tanh((s - 0.5*t - 1.85)/1e-6) - tanh((s - 1.85 - sqrt(pi)*5e-6 - 0.5*t)/1e-6))",
    ],
)
def test_a_peak_in_a_boundary_condition_is_not_overlooked(flux, tmp_path):
    """Each lets in a heat of sqrt(pi)."""
    task = RAMP | {"boundary": [f"u_n = {flux} on x = 0", "u_n = 0 on x = 1"], "search": True}
    if train(tmp_path, task, train={"steps": 2})["solved"]:
        assert palmette.predict(tmp_path / "run", [[0.5, 10]])["u"].item() == pytest.approx(1 + math.pi**0.5, rel=0.03)


@pytest.mark.parametrize("place", [0.41, 4.1], ids=["within", "beyond"])
def test_a_ridge_between_fields_is_not_overlooked_in_five_coordinates(place, tmp_path):
    task = {"domain": {name: [0, 1] for name in "abcyz"}, "boundary": ["s = a", "u = 1"], "search": True}
    task["equation"] = ["laplace(s) = 0", f"laplace(u) = 1e9*exp(-1e16*(s - 0.3*b - {place})^2)"]
    assert train(tmp_path, task, train={"steps": 1})["solved"] == (place > 1)


def test_an_offset_does_not_hide_an_error(tmp_path):
    task = {"domain": LINE, "equation": "u_xx = -900*sin(30*x)", "boundary": "u = 293 + sin(30*x)", "scale": False}
    done = train(tmp_path, task | {"accuracy": 0.05}, train={"steps": 30})
    assert done["solved"] is False and done["error_estimate"] < 0.05 and "of its variation" in done["verdict"]


def test_a_seed_on_an_offset_grows(tmp_path):
    task = {
        "domain": {"x": [0, 1], "t": [0, 40]},
        "equation": "u_t = 0.01*u_xx + (u - 300)*(350 - u)/50",
        "initial": "u = 300 + 1e-7",
        "boundary": "u_x = 0",
        "exact": "300 + 50/(1 + 5e8*exp(-t))",
    }
    done = train(tmp_path, task)
    assert done["solved"] and done["error"] < 1e-4


def test_a_network_that_rests_on_an_unstable_state_is_not_called_solved(tmp_path):
    task = {"domain": {"t": [0, 60]}, "equation": "u_t = (u - 1)*(2 - u)", "initial": "u = 1 + 1e-12", "points": 64}
    assert train(tmp_path, task, train={"steps": 30})["solved"] is False


def test_a_rest_that_the_walls_make_stable_takes_long_windows(tmp_path):
    task = HEAT | {"domain": LINE | {"t": [0, 1000]}, "equation": "u_t = u_xx + 5*u", "search": True}
    assert train(tmp_path, task, train={"steps": 20})["solved"]


def test_a_smooth_mode_is_not_taken_for_the_rough_one_near_the_guess(tmp_path):
    """The L-shaped membrane's lowest eigenvalue is 9.6397, and its third is 2 pi^2."""
    task = {"domain": {"x": [-1, 1], "y": [-1, 1]}, "region": "domain - box(0, 1, -1, 0)", "boundary": "u = 0"}
    task |= {"equation": "-laplace(u) = k*u", "search": True}
    done = train(tmp_path, task | {"unknowns": {"k": 9}}, train={"steps": 6})
    assert not done["solved"] or done["metrics"]["unknowns.k"] == pytest.approx(9.6397, rel=0.01)
    assert train(tmp_path, task | {"unknowns": {"k": 19.5}})["solved"]


def test_the_ground_state_of_a_narrow_well(tmp_path):
    task = {"domain": {"x": [-18, 18]}, "unknowns": {"E": 0.9}, "equation": "-u_xx + x^2*u = E*u", "boundary": "u = 0"}
    assert train(tmp_path, task)["metrics"]["unknowns.E"] == pytest.approx(1, rel=1e-8)


@pytest.mark.slow
def test_what_must_pass_through_a_neck_counts(tmp_path):
    """The neck and the right side have the same resistance, so the right pad is at about a half."""
    task = {
        "domain": {"x": [0, 3], "y": [0, 1]},
        "region": "box(0, 1, 0, 1) + box(2, 3, 0, 1) + box(0.9, 2.1, 0.495, 0.505)",
        "equation": "laplace(u) = 0",
        "boundary": ["u = 1 on x = 0", "u_n + 0.01*u = 0 on x = 3", "u_n = 0 on 0 < x < 3"],
        "search": True,
    }
    done = train(tmp_path, task, train={"steps": 9})
    assert done["error_estimate"] > abs(palmette.predict(tmp_path / "run", [[2.5, 0.5]])["u"].item() - 0.49) / 5


def test_a_thin_fin_cools_as_its_mean_temperature_does(tmp_path):
    task = {
        "domain": {"x": [0, 0.5], "y": [0, 5e-4]},
        "equation": "laplace(T) = 0",
        "boundary": ["T = 100 on x = 0", "T_n = 0 on x = 0.5", "-200*T_n = 5*T on 0 < x < 0.5"],
        "exact": "100*cosh(10*(0.5 - x))/cosh(5)",
    }
    done = train(tmp_path, task | {"search": True}, train={"steps": 1})
    assert done["solved"] and done["error"] < 1e-4


@pytest.mark.slow
def test_what_leaks_from_a_slender_part_counts(tmp_path):
    task = {
        "domain": PLATE["domain"],
        "region": "box(0, 1, 0, 0.005) + box(0, 0.005, 0, 1)",
        "equation": "laplace(u) = 0",
        "boundary": ["u = 1 on x = 1", "u = 0 on y = 1", "u_n = 0 on x < 1 and y < 1"],
        "exact": "(1 + x - y)/2",
        "search": True,
    }
    done = train(tmp_path, task, train={"steps": 3})
    assert done["error_estimate"] > done["error"] / 5 > 0.01


@pytest.mark.parametrize(
    ("equation", "exact"),
    [
        ("u_rr + u_r/r", "log(r)/log(1e-5)"),
        ("d(r*u_r, r)", "log(r)/log(1e-5)"),
        ("u_rr + 2*u_r/r", "(1/r - 1)/(1e5 - 1)"),
    ],
)
def test_the_field_around_a_thin_wire_or_a_small_electrode(equation, exact, tmp_path):
    task = {"domain": {"r": [1e-5, 1]}, "equation": equation, "boundary": ["u = 1 on r < 0.5", "u = 0 on r = 1"]}
    done = train(tmp_path, task | {"exact": exact})
    assert done["solved"] and done["error"] < 1e-4


@pytest.mark.parametrize(
    ("equation", "centre"),
    [("u_rr + u_r/r", 310), ("u_rr + 2*u_r/r", 301), ("d(r*u_r, r) = -1000*r", 560)],
)
def test_a_value_on_an_axis_that_the_equation_cannot_take_is_not_solved(equation, centre, tmp_path):
    task = {"domain": {"r": [0, 1]}, "equation": equation, "boundary": [f"u = {centre} on r = 0", "u = 300 on r = 1"]}
    assert train(tmp_path, task | {"search": True}, train={"steps": 3})["solved"] is False


@pytest.mark.parametrize("condition", ["-15*T_r = 1e4", "15*T_r = 100*(T - 293)", "-T_n = 500"])
def test_a_flux_through_an_axis_is_not_solved(condition, tmp_path):
    task = {"domain": {"r": [0, 0.01]}, "equation": "15*(T_rr + T_r/r) + 6e7"}
    assert train(tmp_path, task | {"boundary": [f"{condition} on r = 0", "T = 300 on r = 0.01"]})["solved"] is False


@pytest.mark.parametrize("source", ["-2*pi*r*1.5*u_r = 100", "-4*pi*r^2*8.854e-12*(1 + u)*u_r = 1e-9"])
def test_a_source_on_an_axis_is_refused(source, tmp_path):
    task = {"domain": {"r": [0, 1]}, "equation": "u_rr + u_r/r", "boundary": [f"{source} on r = 0", "u = 283 on r = 1"]}
    with pytest.raises(ValueError, match="begin the domain at its radius"):
        train(tmp_path, task)


DISC = {
    "domain": {"r": [0, 1], "theta": [0, 6.283185307179586]},
    "periodic": ["theta"],
    "equation": "u_rr + u_r/r + d(u_theta, theta)/r^2",
}


@pytest.mark.parametrize(
    ("centre", "solved"),
    [("u = 300", True), *(pytest.param(c, False, marks=pytest.mark.slow) for c in ("u = 301", "u_r = -5"))],
)
def test_the_centre_of_a_disc_takes_only_what_the_rim_gives_it(centre, solved, tmp_path):
    task = DISC | {"boundary": [f"{centre} on r = 0", "u = 300 + cos(theta) on r = 1"]}
    assert train(tmp_path, task, train={"seconds": 5})["solved"] is solved


@pytest.mark.parametrize(
    ("terms", "boundary", "solved"),
    [
        ("u - u/r^2", ["u = 0 on r = 0", "u_r = 0.5 on r = 0"], True),
        ("-0.25*u/r^2", ["u = 0 on r = 0", "u = 1 on r = 1"], True),
        ("-9*u/r^2", ["u = 1 on r = 0", "u = 1 on r = 1"], False),
    ],
    ids=["J1", "a square root", "a value that the order forbids"],
)
def test_the_axis_of_a_bessel_equation(terms, boundary, solved, tmp_path):
    task = {"domain": {"r": [0, 1]}, "equation": f"u_rr + u_r/r + ({terms})", "boundary": boundary}
    assert train(tmp_path, task, train={} if solved else {"seconds": 3})["solved"] is solved


def test_the_insulated_tip_of_a_tapering_fin_is_solved(tmp_path):
    task = {"domain": {"x": [0, 0.1]}, "equation": "d((0.1 - x)*T_x, x) = 25*(T - 293)"}
    assert train(tmp_path, task | {"boundary": ["T = 400 on x = 0", "T_x = 0 on x = 0.1"]})["solved"]


def test_a_field_that_leaves_a_much_wider_table_is_not_solved(tmp_path):
    (table := tmp_path / "rate.csv").write_text("c,R\n" + "".join(f"{c},{c / 100}\n" for c in range(1, 101)))
    task = {"domain": {"t": [0, 250]}, "tables": {"R": str(table)}, "equation": "c_t = -R", "initial": "c = 2"}
    assert train(tmp_path, task)["solved"] is False


@pytest.mark.parametrize(
    ("equation", "boundary", "exact"),
    [
        ("u_rr + u_r/r = -1000", ["u = 550 on r = 0", "u = 300 on r = 1"], "550 - 250*r^2"),
        ("u_rr + u_r/r", "u = 300", "300"),
        ("u_rr + 2*u_r/r + u^5", ["u = 1 on r = 0", "u_r = 0 on r = 0"], "1/sqrt(1 + r^2/3)"),
    ],
    ids=["the value that it has anyway", "a constant", "Lane-Emden"],
)
def test_a_value_on_an_axis_that_the_solution_has_is_solved(equation, boundary, exact, tmp_path):
    done = train(tmp_path, {"domain": {"r": [0, 1]}, "equation": equation, "boundary": boundary, "exact": exact})
    assert done["solved"] and done["error"] < 1e-6


@pytest.mark.parametrize(
    ("ends", "equation", "guess", "value"),
    [
        ([0, 40], "-u_xx/2 - u/x = E*u", -0.45, -0.5),
        ([0, 40], "-u_xx/2 - u/x = E*u", -0.2, -0.125),
        ([0, 1], "-u_xx = E*u", -1000, math.pi**2),
        ([-10, 10], "-u_xx/2 + x^2*u/2 = E*u", -100, 0.5),
        ([-2, 15], "-u_xx + 25*(exp(-2*x) - 2*exp(-x))*u = E*u", -20, -20.25),
    ],
    ids=["hydrogen", "its second state", "a string from far below", "an oscillator from far below", "Morse's well"],
)
def test_a_mode_that_lives_in_a_corner_of_the_domain_is_found(ends, equation, guess, value, tmp_path):
    done = train(tmp_path, {"domain": {"x": ends}, "unknowns": {"E": guess}, "equation": equation, "boundary": "u"})
    assert done["solved"] and done["metrics"]["unknowns.E"] == pytest.approx(value, rel=1e-6)
