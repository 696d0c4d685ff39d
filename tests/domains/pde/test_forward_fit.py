"""Unknowns that one series cannot fit, and that are fitted by solving the problem for each of their values."""

import re

import numpy as np
import palmette
import pytest
import torch
from equations import train

COOLING = {"domain": {"t": [0, 1800]}, "initial": "T = 353"}
TIMES = np.linspace(30, 1800, 60)
COOLED = 293 + 60 * np.exp(-TIMES / 600)


def measured(folder, noise, **columns):
    *points, values = columns.values()
    values = values + np.random.default_rng(0).normal(0, noise, len(values))
    np.savetxt(
        folder / "m.csv", np.column_stack([*points, values]), delimiter=",", header=",".join(columns), comments=""
    )
    return {"measurements": folder / "m.csv"}


def test_the_rate_of_a_drug_that_is_given_in_pulses(tmp_path):
    t = np.linspace(0.5, 24, 48)

    def level(k):
        since = [np.maximum(t - start, 0) for start in (0, 0.25, 8, 8.25, 16, 16.25)]
        return sum((-1) ** i * 40 / k * (1 - np.exp(-k * s)) for i, s in enumerate(since))

    task = {
        "domain": {"t": [0, 24]},
        "unknowns": {"k": 1},
        "equation": "c_t = where(t < 0.25 or 8 < t < 8.25 or 16 < t < 16.25, 40, 0) - k*c",
        "initial": "c = 0",
    }
    done = train(tmp_path, task | measured(tmp_path, 0.05, t=t, c=level(0.3)) | {"noise": "0.05"})
    bar = 0.05 / np.linalg.norm((level(0.3001) - level(0.3)) / 1e-4)
    assert done["solved"] and done["metrics"]["error_bars.k"] == pytest.approx(bar, rel=0.25)
    assert done["metrics"]["unknowns.k"] == pytest.approx(0.3, abs=3 * bar) and "k is 0." in done["verdict"]
    found = palmette.predict(tmp_path / "run", t[:, None], evaluate=["c", "k"])
    assert found["c"].numpy().ravel() == pytest.approx(level(done["metrics"]["unknowns.k"]), abs=1e-6)
    assert found["k"][0].item() == done["metrics"]["unknowns.k"]
    assert "anew for each value" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_a_diffusivity_after_a_step_at_the_surface(tmp_path):
    x, t = (a.ravel() for a in np.meshgrid([0.005, 0.01, 0.02], np.linspace(20, 600, 30)))
    exact = 293 + 60 * torch.special.erfc(torch.tensor(x / np.sqrt(4 * 5e-7 * t))).numpy()
    task = {
        "domain": {"x": [0, 0.1], "t": [0, 600]},
        "unknowns": {"a": 1e-6},
        "equation": "T_t = a*T_xx",
        "initial": "T = 293",
        "boundary": ["T = 353 on x = 0", "T = 293 on x = 0.1"],
    }
    done = train(tmp_path, task | measured(tmp_path, 0.1, x=x, t=t, T=exact))
    assert done["solved"] and done["metrics"]["unknowns.a"] == pytest.approx(5e-7, rel=3e-3)
    assert palmette.predict(tmp_path / "run", [[x[-1], t[-1]]])["T"].item() == pytest.approx(exact[-1], abs=0.1)


def test_unknowns_of_which_only_a_ratio_matters_are_named(tmp_path):
    task = COOLING | {"unknowns": {"h": 10, "m": 1}, "equation": "900*m*T_t = -0.1*h*(T - 293)"}
    done = train(tmp_path, task | measured(tmp_path, 0.05, t=TIMES, T=COOLED))
    assert not done["solved"] and any(f"do not determine {name}." in done["verdict"] for name in "hm")
    assert done["metrics"]["unknowns.h"] / done["metrics"]["unknowns.m"] == pytest.approx(15, rel=0.01)


def test_measurements_in_other_units_are_named(tmp_path):
    task = COOLING | {"unknowns": {"h": 10}, "equation": "900*T_t = -0.1*h*(T - 293)"}
    done = train(tmp_path, task | measured(tmp_path, 0.05, t=TIMES, T=COOLED - 273))
    assert not done["solved"] and "misses the measurements of T" in done["verdict"]


def test_three_noisy_measurements_give_the_least_squares_fit(tmp_path):
    t = np.array([300.0, 900, 1500])
    task = COOLING | {"unknowns": {"k": 1e-3}, "equation": "T_t = -k*(T - 293)"}
    done = train(tmp_path, task | measured(tmp_path, 0.3, t=t, T=293 + 60 * np.exp(-t / 600)))
    read = np.loadtxt(tmp_path / "m.csv", delimiter=",", skiprows=1)[:, 1]
    k = 1 / 600
    for _ in range(20):
        slopes, misses = -60 * t * np.exp(-k * t), 293 + 60 * np.exp(-k * t) - read
        k -= slopes @ misses / (slopes @ slopes)
    assert done["metrics"]["unknowns.k"] == pytest.approx(k, rel=2e-4)
    assert done["metrics"]["error_bars.k"] == pytest.approx(np.sqrt(misses @ misses / 2 / (slopes @ slopes)), rel=0.05)


def test_the_error_bars_of_two_unknowns_that_nearly_stand_in_for_each_other(tmp_path):
    """An Arrhenius rate on a ramp of temperature."""
    fine = np.linspace(0, 1000, 20001)

    def left(a, e):
        rates = a * np.exp(-e / (350 + 0.06 * fine))
        return np.exp(-0.05 * (np.cumsum(rates) - (rates + rates[0]) / 2))[500::500]

    task = {"domain": {"t": [0, 1000]}, "unknowns": {"A": 1e8, "E": 9400}, "initial": "c = 1", "noise": "0.001"}
    task |= {"equation": "c_t = -A*exp(-E/(350 + 0.06*t))*c"}
    metrics = train(tmp_path, task | measured(tmp_path, 5e-4, t=fine[500::500], c=left(2e8, 9600)))["metrics"]
    a, e = metrics["unknowns.A"], metrics["unknowns.E"]
    slopes = np.stack([(left(a * 1.000001, e) - left(a, e)) / 1e-6, (left(a, e + 0.001) - left(a, e)) / 0.001])
    bars = 0.001 * np.sqrt(np.diag(np.linalg.inv(slopes @ slopes.T))) * [a, 1]
    assert [metrics["error_bars.A"], metrics["error_bars.E"]] == pytest.approx(bars, rel=0.03)


HOURS = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24])
DOSE = {"domain": {"t": [0, 24]}, "fields": ["A", "C"], "initial": ["A = 500", "C = 0"]}
PLASMA = 500 / 30 * 1.2 / (1.2 - 0.15) * (np.exp(-0.15 * HOURS) - np.exp(-1.2 * HOURS))


@pytest.mark.parametrize(("loss", "value"), [("ke", 0.15), ("CL/V", 4.5)])
def test_rates_that_can_change_places_are_both_named(loss, value, tmp_path):
    """Absorption at 1.2 and elimination at 0.15 in 30 litres give the curve of 0.15 and 1.2 in 3.75 litres."""
    name = loss[:2]
    task = DOSE | {"equation": ["A_t = -ka*A", f"C_t = ka*A/V - {loss}*C"], "unknowns": {"ka": 0.5, name: 1, "V": 10}}
    done = train(tmp_path, task | measured(tmp_path, 1e-3, t=HOURS, C=PLASMA))
    named = re.findall(rf"{name} = ([\d.]+)", done["verdict"]), re.findall(r"V = ([\d.]+)", done["verdict"])
    assert not done["solved"] and "as well as" in done["verdict"]
    assert sorted(map(float, named[0])) == pytest.approx([value, 1.2 if name == "ke" else value], rel=3e-3)
    assert sorted(map(float, named[1])) == pytest.approx([3.75, 30], rel=3e-3)


@pytest.mark.parametrize(("guesses", "meant"), [((1, 0.1, 25), (1.2, 0.15, 30)), ((0.1, 1, 5), (0.15, 1.2, 3.75))])
def test_near_first_guesses_choose_between_equal_fits(guesses, meant, tmp_path):
    names = ("ka", "ke", "V")
    task = DOSE | {
        "equation": ["A_t = -ka*A", "C_t = ka*A/V - ke*C"],
        "unknowns": dict(zip(names, guesses, strict=True)),
    }
    done = train(tmp_path, task | measured(tmp_path, 1e-3, t=HOURS, C=PLASMA))
    assert done["solved"] and "further from the first guesses" in done["verdict"]
    assert [done["metrics"][f"unknowns.{name}"] for name in names] == pytest.approx(meant, rel=3e-3)


SWAPPING = DOSE | {"equation": ["A_t = -ka*A", "C_t = ka*A/V - ke*C"], "unknowns": {"ka": 0.5, "ke": 1, "V": 10}}


def test_no_budget_lets_a_search_overlook_rates_that_change_places(tmp_path):
    task, verdicts = SWAPPING | measured(tmp_path, 1e-3, t=HOURS, C=PLASMA) | {"search": True}, []
    for steps in (2, 4, 7, 12):
        done = train(tmp_path, task, train={"steps": steps})
        assert not done["solved"]
        verdicts.append(done["verdict"])
    assert any("the budget ended before the search for other values" in verdict for verdict in verdicts)


@pytest.mark.parametrize(("guesses", "solved"), [((0.5, 0.4, 10), False), ((1, 0.1, 25), True)])
def test_a_network_is_checked_for_rates_that_change_places(guesses, solved, tmp_path):
    task = SWAPPING | {"unknowns": dict(zip(("ka", "ke", "V"), guesses, strict=True))}
    done = train(tmp_path, task | measured(tmp_path, 1e-3, t=HOURS, C=PLASMA), train={"steps": 150})
    assert done["solved"] == solved and "as well" in done["verdict"]


def test_equal_first_guesses_find_the_one_fit_of_a_chain(tmp_path):
    task = DOSE | {"equation": ["A_t = -ka*A", "C_t = ka*A/30 - ke*C"], "unknowns": {"ka": 1, "ke": 1}}
    done = train(tmp_path, task | measured(tmp_path, 1e-3, t=HOURS, C=PLASMA))
    assert done["solved"] and "as well" not in done["verdict"]
    assert [done["metrics"]["unknowns.ka"], done["metrics"]["unknowns.ke"]] == pytest.approx([1.2, 0.15], rel=1e-3)


def test_a_first_guess_of_the_wrong_sign(tmp_path):
    task = COOLING | {"unknowns": {"k": 1e-3}, "equation": "T_t = k*where(t < 900, 1, 2)*(T - 293)"}
    exact = 293 + 60 * np.exp(-np.maximum(TIMES, 2 * TIMES - 900) / 600)
    done = train(tmp_path, task | measured(tmp_path, 0.05, t=TIMES, T=exact))
    assert done["solved"] and done["metrics"]["unknowns.k"] == pytest.approx(-1 / 600, rel=3e-3)


def test_a_forecast_counts_the_error_that_its_unknown_gives_it(tmp_path):
    """A change of r changes exp(r t) by t exp(r t)."""
    t, all_of_it = np.linspace(0.5, 20, 40), np.linspace(0, 80, 8001)
    task = {"domain": {"t": [0, 80]}, "unknowns": {"r": 0.1}, "equation": "N_t = r*N", "initial": "N = 10"}
    done = train(tmp_path, task | measured(tmp_path, 4, t=t, N=10 * np.exp(0.17 * t)) | {"noise": "4"})
    bar, growth = done["metrics"]["error_bars.r"], np.exp(0.17 * all_of_it)
    assert (
        bar < 0.003 * 0.17 and not done["solved"] and "error of N" in done["verdict"] and "r is 0.1" in done["verdict"]
    )
    assert done["error_estimate"] == pytest.approx(
        bar * np.linalg.norm(all_of_it * growth) / np.linalg.norm(growth), rel=0.05
    )


def test_as_many_measurements_as_unknowns_are_said_to_be_exact(tmp_path):
    task = COOLING | {"unknowns": {"k": 1e-3}, "equation": "T_t = -k*(T - 293)"}
    done = train(tmp_path, task | measured(tmp_path, 0, t=TIMES[20:21], T=COOLED[20:21]))
    assert done["metrics"]["unknowns.k"] == pytest.approx(1 / 600) and "as exact" in done["verdict"]
    assert "±" not in done["verdict"]


def test_an_energy_of_activation_from_a_guess_at_which_nothing_reacts(tmp_path):
    task = {"domain": {"t": [0, 1800]}, "unknowns": {"E": 3e5}, "initial": "C = 1"}
    task |= {"equation": f"C_t = -{np.exp(1e5 / 2900) / 600}*exp(-E/2900)*C"}
    done = train(tmp_path, task | measured(tmp_path, 0.003, t=TIMES, C=np.exp(-TIMES / 600)))
    assert done["solved"] and done["metrics"]["unknowns.E"] == pytest.approx(1e5, rel=1e-3)


def test_noise_in_proportion_to_the_values(tmp_path):
    t, random = np.linspace(0, 200, 400), np.random.default_rng(1)
    task = {"domain": {"t": [0, 200]}, "unknowns": {"k": 0.1}, "equation": "N_t = -k*N", "initial": "N = 1e4"}
    exact = 1e4 * np.exp(-0.05 * t)
    done = train(tmp_path, task | measured(tmp_path, 0, t=t, N=exact * (1 + 0.02 * random.normal(size=400))))
    assert done["solved"] and done["metrics"]["error_bars.k"] == pytest.approx(0.02 / np.linalg.norm(t), rel=0.1)


def test_noise_that_is_larger_where_the_fit_depends_on_it(tmp_path):
    t = np.linspace(0, 1800, 400)
    slopes, noise = 60 * t * np.exp(-t / 600), np.where(abs(t - 600) < 100, 0.5, 0.02)
    task = COOLING | {"unknowns": {"k": 1e-3}, "equation": "T_t = -k*(T - 293)"}
    done = train(tmp_path, task | measured(tmp_path, noise, t=t, T=293 + 60 * np.exp(-t / 600)))
    assert done["metrics"]["error_bars.k"] == pytest.approx(
        np.linalg.norm(slopes * noise) / (slopes @ slopes), rel=0.15
    )


@pytest.mark.parametrize("noise", [{}, {"noise": "N = 0.03*N"}], ids=["estimated", "given"])
def test_growth_whose_noise_grows_with_it(noise, tmp_path):
    """In logarithms the noise is even, and the fit is a line."""
    t, errors = np.arange(13.0), 0.03 * np.random.default_rng(2).normal(size=13)
    task = {"domain": {"t": [0, 30]}, "unknowns": {"r": 0.3}, "equation": "N_t = r*N", "initial": "N = 10"}
    done = train(tmp_path, task | measured(tmp_path, 0, t=t, N=10 * np.exp(0.5 * t + errors)) | noise)
    bar = 0.03 / np.linalg.norm(t)
    assert done["metrics"]["unknowns.r"] == pytest.approx(0.5 + t @ errors / (t @ t), abs=0.5 * bar)
    assert not done["solved"] and done["metrics"]["error_bars.r"] == pytest.approx(bar, rel=0.4)


def test_unknowns_in_every_term_do_not_all_vanish(tmp_path):
    t = np.linspace(0.5, 20, 40)
    task = {"domain": {"t": [0, 20]}, "unknowns": {"m": 50, "c": 0.1}, "equation": "m*v_t = m*9.81 - c*v^2"}
    done = train(tmp_path, task | {"initial": "v = 0"} | measured(tmp_path, 0.3, t=t, v=56 * np.tanh(9.81 * t / 56)))
    assert not done["solved"] and "do not determine" in done["verdict"]
    assert done["metrics"]["unknowns.c"] / done["metrics"]["unknowns.m"] == pytest.approx(9.81 / 56**2, rel=0.01)


@pytest.mark.slow
def test_rates_that_change_places_in_a_diffusing_chain(tmp_path):
    x, t = (a.ravel() for a in np.meshgrid(np.linspace(0.1, 0.9, 7), np.linspace(0.2, 6, 15)))
    made = (
        np.exp(-0.01 * np.pi**2 * t) * np.sin(np.pi * x) * (1 - (1.2 * np.exp(-0.3 * t) - 0.3 * np.exp(-1.2 * t)) / 0.9)
    )
    task = {
        "domain": {"x": [0, 1], "t": [0, 6]},
        "unknowns": {"j": 0.5, "k": 0.7},
        "equation": ["A_t = 0.01*A_xx - j*A", "B_t = 0.01*B_xx + j*A - k*B", "C_t = 0.01*C_xx + k*B"],
        "initial": ["A = sin(pi*x)", "B = 0", "C = 0"],
        "boundary": ["A = 0", "B = 0", "C = 0"],
    }
    done = train(tmp_path, task | measured(tmp_path, 3e-4, x=x, t=t, C=made))
    assert not done["solved"] and "as well as" in done["verdict"]


@pytest.mark.parametrize("seed", range(4))
def test_the_largest_of_a_few_values_does_not_hide_its_noise(seed, tmp_path):
    t, errors = np.linspace(0, 60, 7), 0.04 * np.random.default_rng(seed).normal(size=7)
    task = {"domain": {"t": [0, 60]}, "unknowns": {"N0": 1e6, "k": 0.05}, "equation": "N_t = -k*N", "initial": "N = N0"}
    found = train(tmp_path, task | measured(tmp_path, 0, t=t, N=5e6 * np.exp(-0.1 * t) * (1 + errors)))["metrics"]
    assert found["unknowns.N0"] == pytest.approx(5e6, abs=4 * found["error_bars.N0"])
    assert found["error_bars.N0"] < 0.1 * 5e6


def test_noise_that_grows_with_a_field_that_also_diffuses(tmp_path):
    t, errors = np.arange(1.0, 13), 0.04 * np.random.default_rng(6).normal(size=12)
    grown = 10 * np.exp((0.5 - 0.01 * np.pi**2) * t) * (1 + errors)
    task = {"domain": {"x": [0, 1], "t": [0, 14]}, "unknowns": {"r": 0.4}, "equation": "N_t = 0.01*N_xx + r*N"}
    task |= {"initial": "N = 10*sin(pi*x)", "boundary": "N = 0"}
    done = train(tmp_path, task | measured(tmp_path, 0, x=np.full(12, 0.5), t=t, N=grown))
    assert not done["solved"]
    assert done["metrics"]["unknowns.r"] == pytest.approx(0.5, abs=3 * done["metrics"]["error_bars.r"])


def swinging(folder, hertz, guess):
    t, w = np.append(np.linspace(0, 0.6, 13), 1e-5), 2 * np.pi * hertz
    task = {"domain": {"t": [0, 0.6]}, "unknowns": {"k": guess}, "equation": "x_tt + k*x = 0"}
    return train(folder, task | {"initial": ["x = 1", "x_t = 0"]} | measured(folder, 0.01, t=t, x=np.cos(w * t)))


@pytest.mark.slow
def test_the_frequency_that_the_samples_resolve_is_not_lost_to_an_alias(tmp_path):
    """At 20 samples a second, 7 Hz looks like 13 and 27."""
    low, between, high = (swinging(tmp_path, 7, guess) for guess in (500, 32000, 29000))
    assert low["metrics"]["unknowns.k"] == pytest.approx((14 * np.pi) ** 2, rel=3e-3)
    assert not between["solved"] and re.search("swings faster|as well as", between["verdict"])
    assert high["solved"] and high["metrics"]["unknowns.k"] == pytest.approx((54 * np.pi) ** 2, rel=3e-3)


@pytest.mark.slow
def test_a_guess_just_under_nyquists_limit_does_not_choose_between_a_frequency_and_its_alias(tmp_path):
    done = swinging(tmp_path, 13, 60**2)
    assert not done["solved"] and "as well as" in done["verdict"]


@pytest.mark.slow
def test_the_guess_of_a_damping_does_not_count_between_two_frequencies(tmp_path):
    t = np.linspace(0, 1, 21)
    task = {"domain": {"t": [0, 1]}, "unknowns": {"c": 0.4, "w": 44.8}, "equation": "x_tt + c*x_t + w^2*x = 0"}
    swings = measured(tmp_path, 1e-3, t=t, x=np.exp(-t / 2) * np.cos(44 * t))
    done = train(tmp_path, task | {"initial": ["x = 1", "x_t = -0.5"]} | swings)
    assert done["solved"] and done["metrics"]["unknowns.w"] == pytest.approx(44, rel=1e-3)


def undamped(folder, t, w, guess):
    task = {"domain": {"t": [0, t.max()]}, "unknowns": {"w": guess}, "equation": "x_tt + w^2*x = 0"}
    return train(folder, task | {"initial": ["x = 1", "x_t = 0"]} | measured(folder, 0.002, t=t, x=np.cos(w * t)))


@pytest.mark.slow
def test_a_rough_guess_does_not_choose_between_exact_aliases(tmp_path):
    """At two samples a second, 9 radians a second look like 4 pi - 9."""
    t, alias = np.linspace(0, 10, 21), 4 * np.pi - 9
    rough = undamped(tmp_path, t, 9, 4)
    named = sorted(float(w) for w in re.findall(r"w = (\d+\.?\d*)", rough["verdict"]))
    assert not rough["solved"] and named == pytest.approx([alias, 9], rel=1e-3)
    for meant in named:
        done = undamped(tmp_path, t, 9, meant)
        assert done["solved"] and done["metrics"]["unknowns.w"] == pytest.approx(meant, rel=1e-3)
        assert "as well, but" in done["verdict"]


@pytest.mark.slow
def test_a_rough_guess_rules_out_a_far_faster_alias_and_the_verdict_names_that(tmp_path):
    done = undamped(tmp_path, np.linspace(0, 10, 21), 2, 1.7)
    assert done["solved"] and done["metrics"]["unknowns.w"] == pytest.approx(2, rel=1e-3)
    assert "(w = 10.57) as well" in done["verdict"]


@pytest.mark.slow
def test_an_alias_of_a_ripple_on_a_high_level_is_a_rival_too(tmp_path):
    t = np.linspace(0, 10, 21)
    task = {"domain": {"t": [0, 10]}, "unknowns": {"w": 4}, "equation": "x_tt + w^2*(x - 300) = 0"}
    done = train(
        tmp_path, task | {"initial": ["x = 301", "x_t = 0"]} | measured(tmp_path, 0.002, t=t, x=300 + np.cos(9 * t))
    )
    assert not done["solved"] and "as well as" in done["verdict"]


@pytest.mark.slow
def test_an_alias_that_needs_another_amplitude_is_found(tmp_path):
    t = np.linspace(0, 10, 21)
    task = {"domain": {"t": [0, 10]}, "unknowns": {"w": 5, "v": 0.5}, "equation": "x_tt + w^2*x = 0"}
    done = train(
        tmp_path, task | {"initial": ["x = 0", "x_t = v"]} | measured(tmp_path, 5e-4, t=t, x=np.sin(14 * t) / 14)
    )
    assert not done["solved"] and "w = 14" in done["verdict"]


def driven(folder, forcing, unknowns, t, v):
    task = {"domain": {"t": [0, t.max()]}, "unknowns": unknowns, "equation": f"tau*v_t + v = {forcing}"}
    return train(folder, task | {"initial": "v = 0"} | measured(folder, 0.002, t=t, v=v))


def lagging(t, tau, w, phase):
    """The solution of tau v' + v = sin(w t + phase) from 0."""
    steady = np.imag(np.exp(1j * (w * t + phase)) / (1 + 1j * w * tau))
    return steady - steady[0] * np.exp(-t / tau)


@pytest.mark.slow
def test_a_weak_ripple_is_found_from_a_frequency_that_is_whole_turns_off(tmp_path):
    t = np.linspace(0, 0.1, 200)
    v = 5 * (1 - np.exp(-t / 0.02)) + 0.6 * lagging(t, 0.02, 120 * np.pi, 0)
    done = driven(tmp_path, "5 + A*sin(2*pi*f*t)", {"A": 0.2, "f": 40, "tau": 0.05}, t, v)
    assert done["solved"] and done["metrics"]["unknowns.f"] == pytest.approx(60, rel=1e-3)


@pytest.mark.slow
def test_a_phase_plus_whole_turns_is_no_rival(tmp_path):
    t = np.linspace(0, 2, 100)
    done = driven(tmp_path, "sin(10*t + p)", {"p": 1, "tau": 0.2}, t, lagging(t, 0.1, 10, 2.6))
    assert done["solved"] and "as well" not in done["verdict"]
    assert done["metrics"]["unknowns.p"] == pytest.approx(2.6, rel=3e-3)


@pytest.mark.slow
def test_a_fit_to_late_measurements_is_not_whole_turns_off(tmp_path):
    done = undamped(tmp_path, np.linspace(9.7, 10, 16), 10, 8.8)
    assert done["solved"] and done["metrics"]["unknowns.w"] == pytest.approx(10, rel=1e-3)


@pytest.mark.slow
def test_an_alias_that_uneven_times_tell_apart_is_found(tmp_path):
    done = undamped(tmp_path, np.arange(11) + np.random.default_rng(0).uniform(0, 0.02, 11), 4.5, 1.9)
    assert not done["solved"] and done["metrics"]["unknowns.w"] == pytest.approx(4.5, rel=1e-3)


def test_two_sensors_far_apart_give_the_speed_of_a_wave(tmp_path):
    x, t = (a.ravel() for a in np.meshgrid([0.15, 0.55], np.linspace(0, 1, 40)))
    task = {"domain": {"x": [0, 1], "t": [0, 1]}, "unknowns": {"c": 1}, "equation": "u_tt = c^2*u_xx"}
    task |= {"initial": ["u = sin(3*pi*x)", "u_t = 0"], "boundary": "u = 0"}
    done = train(tmp_path, task | measured(tmp_path, 1e-3, x=x, t=t, u=np.sin(3 * np.pi * x) * np.cos(3.3 * np.pi * t)))
    assert done["solved"] and done["metrics"]["unknowns.c"] == pytest.approx(1.1, rel=1e-3)
