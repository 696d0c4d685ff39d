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
