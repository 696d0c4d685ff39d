"""Unknowns that one series cannot fit, and that are fitted by solving the problem for each of their values."""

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
