"""Tables, meshes and noisy measurements in a PDE, and its solution as a module."""

import copy
import gzip
import itertools
import math
import pickle
import shutil
import struct

import numpy as np
import palmette
import pytest
import torch
from equations import LINE, SQUARE, STRIP, train
from support import ROOT, shared

MESHES = ROOT / "tests" / "fixtures" / "meshes"
ROD = {"domain": LINE, "equation": "d(k*u_x, x)", "boundary": "u = x"}


def table(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), delimiter=",", header=header, comments="")
    return path


def test_a_coefficient_from_a_table_stays_in_the_model(tmp_path):
    x = np.random.default_rng(0).permutation(np.linspace(0, 1, 30) ** 2)
    file = table(tmp_path / "k.csv", "X,conductivity", x, np.exp(x))
    done = train(tmp_path, ROD | {"tables": {"k": file}, "exact": "(1 - exp(-x))/(1 - exp(-1))"})
    assert done["solved"] and done["error"] < 1e-6
    file.unlink()
    assert palmette.predict(tmp_path / "run", [[0.3]], evaluate="k_x")["k_x"].item() == pytest.approx(
        math.exp(0.3), 1e-4
    )


@pytest.mark.parametrize("budget", [{}, {"train": {"steps": 30}}], ids=["series", "network"])
def test_a_coefficient_that_depends_on_the_field(budget, tmp_path):
    u = np.linspace(-1, 2, 7)
    task = ROD | {"tables": {"k": table(tmp_path / "k.csv", "u,k", u, 2 + u)}, "exact": "sqrt(4 + 5*x) - 2"}
    assert train(tmp_path, task, **budget)["error"] < 1e-4


def test_a_field_that_leaves_its_table_is_not_solved(tmp_path):
    u = np.linspace(0, 0.5, 7)
    done = train(tmp_path, ROD | {"tables": {"k": table(tmp_path / "k.csv", "u,k", u, 2 + 0 * u)}})
    assert not done["solved"] and "task.tables.k has u only from 0 to 0.5" in done["verdict"]


def test_a_first_state_on_a_grid_or_at_scattered_points(tmp_path):
    x, y = np.linspace(0, 1, 21), np.linspace(0, 1, 17)
    np.savez(tmp_path / "grid.npz", x=x, y=y, start=np.outer(y, x**2))
    points = np.random.default_rng(0).random((900, 2))
    for file in (
        tmp_path / "grid.npz",
        table(tmp_path / "u.csv", "x,y,t,u0", points, 0 * points[:, 0], points[:, 0] ** 2 * points[:, 1]),
    ):
        task = {"domain": SQUARE | {"t": [0, 1]}, "tables": {"u0": file}, "equation": "u_t = 1", "initial": "u = u0"}
        assert train(tmp_path, task | {"exact": "x^2*y + t"})["error"] < 1e-4


def test_a_coarse_table_that_spans_decades_is_interpolated_by_its_logarithms(tmp_path):
    def arrhenius(kelvin):
        return 1e5 * np.exp(-8000 / kelvin)

    nodes = np.array([400.0, 300, 500, 350, 450])
    task = {"domain": {"x": [300, 500]}, "equation": "u_x = k", "boundary": "u = 0 on x = 300"}
    train(tmp_path, task | {"tables": {"k": table(tmp_path / "k.csv", "x,k", nodes, arrhenius(nodes))}})
    found = palmette.predict(tmp_path / "run", grid=41, evaluate="k")["k"].flatten().numpy()
    assert found == pytest.approx(arrhenius(np.linspace(300, 500, 41)), rel=0.01)


def test_a_falling_table_gains_no_hump(tmp_path):
    t, heat = [0, 100, 200, 400, 600, 900, 1200, 3600], [1020, 740, 540, 290, 155, 70, 22, 20]
    task = {"domain": {"t": [0, 3600]}, "equation": "u_t = Q", "initial": "u = 0"}
    train(tmp_path, task | {"tables": {"Q": table(tmp_path / "q.csv", "t,Q", t, heat)}})
    assert palmette.predict(tmp_path / "run", grid=200, evaluate="Q")["Q"].flatten().diff().max() <= 0


@pytest.mark.parametrize(("interpolation", "area"), [("auto", 324), ("linear", 324), ("cubic", 384)])
def test_a_few_corners_are_joined_by_straight_lines(interpolation, area, tmp_path):
    task = {"domain": {"t": [0, 7.2]}, "equation": "u_t = Q", "initial": "u = 0", "interpolation": interpolation}
    train(tmp_path, task | {"tables": {"Q": table(tmp_path / "q.csv", "t,Q", [0, 1.8, 5.4, 7.2], [0, 100, 20, 0])}})
    assert palmette.predict(tmp_path / "run", [[7.2]])["u"].item() == pytest.approx(area, rel=1e-6)


def test_a_table_with_a_step_does_not_overshoot(tmp_path):
    x = np.linspace(0, 1, 11)
    task = ROD | {"tables": {"k": table(tmp_path / "k.csv", "x,k", x, np.where(x < 0.45, 1, 100))}}
    train(tmp_path, task, train={"steps": 1})
    k = palmette.predict(tmp_path / "run", grid=201, evaluate="k")["k"]
    assert [k.min().item(), k.max().item()] == pytest.approx([1, 100])
    with pytest.raises(ValueError, match="would miss the jump"):
        train(tmp_path, task | {"equation": "u_xx = k_xx"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,k\n0,1\n0.2,2\n0.5,3\n", "has x only from 0 to 0.5"),
        ("x,k\n0,1\n0.5,1\n0.5,9\n1,9\n", "line 4 gives another value at the point of .*line 3"),
        ("z,k\n0,1\n1,2\n", "columns that vary among x, u"),
        ("x,a,b\n0,1,2\n1,2,3\n", "needs a column 'k'"),
        ("x,k\n0,1\n0.5,\n1,2\n", "line 3, column 'k'"),
    ],
)
def test_a_faulty_table_is_refused(text, message, tmp_path):
    (tmp_path / "k.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        train(tmp_path, ROD | {"tables": {"k": tmp_path / "k.csv"}})


def test_two_tables_are_joined_at_a_jump(tmp_path):
    halves = {"a": [0, 0.25, 0.5], "b": [0.5, 0.75, 1]}
    tables = {name: table(tmp_path / f"{name}.csv", "t,f", t, t) for name, t in halves.items()}
    task = {"domain": {"t": [0, 1]}, "tables": tables, "equation": "u_t = where(t < 0.5, a, -b)", "initial": "u = 0"}
    assert train(tmp_path, task | {"exact": "where(t < 0.5, t^2/2, 0.25 - t^2/2)"})["error"] < 1e-9


def test_a_table_in_other_units_is_refused(tmp_path):
    with pytest.raises(ValueError, match="other units"):
        train(tmp_path, ROD | {"tables": {"k": table(tmp_path / "k.csv", "x [mm],k", [0, 1000], [1, 2])}})


def test_a_pulse_in_a_long_record_counts(tmp_path):
    t = np.linspace(0, 30, 300_001)
    record = table(tmp_path / "f.csv", "t,f", t, 1e4 * (np.arange(t.size) == 3731))
    with pytest.warns(UserWarning, match="other units"):
        train(tmp_path, {"domain": {"t": [0, 1]}, "tables": {"f": record}, "equation": "u_t = f", "initial": "u = 1"})
    assert palmette.predict(tmp_path / "run", [[1]])["u"].item() == pytest.approx(2, rel=1e-3)


def test_a_point_beyond_the_domain_is_warned_of(tmp_path):
    train(tmp_path, ROD | {"tables": {"k": table(tmp_path / "k.csv", "x,k", [0, 1], [1, 2])}})
    with pytest.warns(UserWarning, match="1 point outside task.domain"):
        palmette.predict(tmp_path / "run", [[0.5], [3]])


def test_the_error_is_not_measured_on_the_measurements(tmp_path):
    (tmp_path / "m.csv").write_text("x,u\n0,0\n0.5,0.5\n")
    (tmp_path / "r.csv").write_text("x,u\n0,0\n0.5,0.5\n1,2\n")
    task = {"kind": "pde", "domain.x": [0, 1], "equation": "u_xx = 0", "measurements": tmp_path / "m.csv"}
    settings = {"task": task, "train.steps": 30, "task.reference": tmp_path / "r.csv"}
    assert palmette.train(None, tmp_path / "a", settings=settings)["error"] == pytest.approx(0.5, abs=1e-3)
    with pytest.raises(ValueError, match="no point is held out"):
        palmette.train(None, tmp_path / "b", settings=settings | {"task.reference": tmp_path / "m.csv"})


def octahedron():
    return [np.diag(signs)[:: math.prod(signs)] * 0.7 for signs in itertools.product((-1, 1), repeat=3)]


def stl_text(solids):
    corners = "".join("vertex {:e} {:+f} {}\n" for _ in range(3))
    facet = "facet normal 0 0 0\nouter loop\n" + corners + "endloop\nendfacet\n"
    bodies = {name: "".join(facet.format(*f.ravel()) for f in facets) for name, facets in solids.items()}
    return "".join(f"solid {name}\n{body}endsolid {name}\n" for name, body in bodies.items()).encode()


def stl_bytes(facets):
    records = b"".join(struct.pack("<12fH", 0, 0, 0, *facet.ravel(), 0) for facet in facets)
    return b"solid, though binary".ljust(80) + struct.pack("<I", len(facets)) + records


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.stl", stl_bytes(octahedron())),
        ("a.STL", stl_text({"": octahedron()}).upper().replace(b"\n", b"\r\n")),
        ("a.stl.gz", gzip.compress(stl_text({"left": octahedron()[:4], "right": octahedron()[4:]}))),
    ],
    ids=["binary", "text", "two solids"],
)
def test_a_body_from_stl(name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    flux = "u_n = 2*x*n_x + z*n_y + y*n_z on " + ("right" if name.endswith("gz") else "x > 0")
    task = {"meshes": {"body": tmp_path / name}, "equation": "laplace(u) = 2", "exact": "x^2 + y*z"}
    done = train(tmp_path, task | {"boundary": ["u = x^2 + y*z on x < 0", flux]})
    assert done["solved"] and done["error"] < 1e-7
    found = palmette.predict(tmp_path / "run", grid=12)
    assert found["u"].isnan().equal(found["x"].abs() + found["y"].abs() + found["z"].abs() > 0.7001)


@pytest.mark.parametrize("name", ["plate-2.msh", "plate-4.msh", "plate-2-binary.msh", "plate-4-binary.msh"])
def test_a_plate_from_gmsh_has_its_physical_groups(name, tmp_path):
    """Each condition is right only in its own place."""
    pin, rest = "u = where(abs(x - 0.7) < 0.21, x, 9) on hot_pin", "u_n = n_x on not inlet and not hot_pin"
    task = {"meshes": {"plate": MESHES / name}, "equation": "laplace(u)", "boundary": ["u = 0 on inlet", pin, rest]}
    assert train(tmp_path, task | {"exact": "x"})["error"] < 1e-9
    assert palmette.predict(tmp_path / "run", grid=3, at={"x": 0.7})["u"].isnan().tolist() == [False, True, False]


def test_a_mesh_may_not_hide_its_group(tmp_path):
    with pytest.raises(ValueError, match="'inlet' is both a group"):
        train(tmp_path, {"meshes": {"inlet": MESHES / "plate-4.msh"}, "equation": "laplace(u)", "boundary": "u"})


@pytest.mark.parametrize(("name", "axes"), [("disc", "xy"), ("ball", "xyz"), ("rod", "xy")])
def test_elements_of_the_second_order_keep_their_curves(name, axes, tmp_path):
    """Each has the radius 1, and so few elements that its chords come within 0.95 of the centre."""
    task = {"meshes": {"part": MESHES / f"{name}-curved.msh"}, "equation": "u = 1", "accuracy": 0}
    train(tmp_path, task, train={"steps": 1})
    found = palmette.predict(tmp_path / "run", grid=25)
    radii, outside = torch.stack([found[axis] for axis in axes]).norm(dim=0), found["u"].isnan()
    assert radii[outside].min() > (0.965 if name == "ball" else 0.995) and radii[~outside].max() < 1.01


def test_a_block_of_tetrahedra(tmp_path):
    task = {"meshes": {"block": MESHES / "block-4.msh"}, "equation": "laplace(u)", "exact": "z"}
    assert train(tmp_path, task | {"boundary": ["u = 0 on base", "u_n = n_z on not base"]})["error"] < 1e-8
    found = palmette.predict(tmp_path / "run", grid=4)
    assert found["u"].isnan().equal((found["x"] > 0.5) & (found["y"] > 0.5)) and found["z"].max() == 0.7


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (stl_bytes(octahedron()[1:]), "not closed"),
        (stl_bytes(octahedron())[:-9], "cut short"),
        (stl_text({"a": octahedron()})[:-40], "line 5.: expected"),
        (b"$MeshFormat\n4.1 1 8\n\0\0\0\1\n", "another kind of processor"),
        ((MESHES / "plate-4-binary.msh").read_bytes()[:-99], "expected more data"),
        (b"v 0 0 0\n", "neither STL nor"),
        (stl_bytes(octahedron() + [facet + 0.2 for facet in octahedron()]), "solids that overlap"),
        ((MESHES / "plate-4.msh").read_bytes(), "it has 2 coordinates, and task.domain has 3"),
    ],
    ids=range(8),
)
def test_a_faulty_mesh_is_refused(contents, message, tmp_path):
    (tmp_path / "m").write_bytes(contents)
    task = {
        "domain": SQUARE | {"z": [0, 1]},
        "meshes": {"m": tmp_path / "m"},
        "equation": "laplace(u)",
        "boundary": "u",
    }
    with pytest.raises(ValueError, match=message):
        train(tmp_path, task)


@pytest.mark.slow
def test_a_box_in_ten_coordinates(tmp_path):
    squares = " + ".join(f"{name}^2" for name in "abcefghijk")
    task = {"domain": {name: [0, 1] for name in "abcefghijk"}, "equation": "laplace(u) = 20"}
    assert train(tmp_path, task | {"boundary": f"u = {squares}", "exact": squares})["error"] < 1e-8


@pytest.mark.slow
def test_a_reference_from_matlab(tmp_path):
    task = {"domain": {"x": [-1, 1], "t": [0, 1]}, "equation": "u_t + u*u_x = 0.01/pi*u_xx", "boundary": "u = 0"}
    task |= {"initial": "u = -sin(pi*x)", "reference": f"{shared('data/pde/burgers_shock.mat')}:x,t,u=usol"}
    assert train(tmp_path, task)["error"] < 1e-4


def test_a_ball_in_five_coordinates(tmp_path):
    task = {"domain": {name: [-1, 1] for name in "abcef"}, "region": "ball(0, 0, 0, 0, 0, 1)"}
    task |= {"equation": "laplace(u) = 10", "boundary": "u_n + u = 3", "exact": "a^2 + b^2 + c^2 + e^2 + f^2"}
    assert train(tmp_path, task)["error"] < 1e-8


@pytest.mark.parametrize("noise", [{}, {"noise": ["a = 0.001", "b = 0.1"]}], ids=["estimated", "given"])
def test_each_field_counts_by_its_noise(noise, tmp_path):
    """Both decay at the rate k, so its error bar is that of the precise one."""
    t, random = np.linspace(0.01, 2, 100), np.random.default_rng(0)
    rows = np.exp(-1.5 * t)[:, None] + random.normal(size=(100, 2)) * [0.001, 0.1]
    task = {"domain": {"t": [0, 2]}, "unknowns": {"k": 1}, "equation": ["a_t = -k*a", "b_t = -k*b"]}
    task |= {"initial": ["a = 1", "b = 1"], "measurements": table(tmp_path / "m.csv", "t,a,b", t, rows)}
    found, bar = train(tmp_path, task | noise)["metrics"], 0.001 / np.linalg.norm(t * np.exp(-1.5 * t))
    assert found["error_bars.k"] == pytest.approx(bar, rel=0.35) and abs(found["unknowns.k"] - 1.5) < 3 * bar


def test_noise_may_vary_from_place_to_place(tmp_path):
    x = np.linspace(0, 1, 200)
    file = table(
        tmp_path / "m.csv", "x,u", x, 2 + np.where(x < 0.5, 1e-4, 1) * np.random.default_rng(0).normal(size=200)
    )
    task = {"domain": LINE, "equation": "u_x = 0", "measurements": file, "exact": "2"}
    assert train(tmp_path, task | {"noise": "where(x < 0.5, 1e-4, 1)"})["error"] < 2e-5


def test_a_coefficient_field_is_found_from_noisy_values(tmp_path):
    x = np.linspace(0, 1, 400)
    file = table(tmp_path / "m.csv", "x,u", x, np.log1p(x) + 0.01 * np.random.default_rng(0).normal(size=400))
    task = {"domain": LINE, "fields": ["u", "a"], "equation": "a*u_x = 1", "measurements": file, "exact": "a = 1 + x"}
    done = train(tmp_path, task)
    assert done["error"] < 0.03 and 0.3 < done["error_estimate"] / done["error"] < 10


def test_boundary_values_are_built_into_a_network(tmp_path):
    task = {"domain": STRIP, "equation": "u_t = u_xx", "initial": "u = 300 + x^2", "build_in": True}
    task |= {"boundary": ["u = 300 + 2*t on x = 0", "u_x = 2 on x = 1"]}
    train(tmp_path, task, train={"steps": 1}, optimizer={"name": "sgd"})
    found = palmette.predict(tmp_path / "run", [[0, 0.3], [0.6, 0], [0.5, 0.5]])["u"]
    assert found[:2].tolist() == pytest.approx([300.6, 300.36], abs=1e-12) and abs(found[2] - 301.25) > 1e-6
    train(tmp_path, task | {"initial": "u = 0"}, train={"steps": 1})  # These clash at a corner, and stay in the loss.
    assert palmette.predict(tmp_path / "run", [[0.6, 0]])["u"].abs() > 1e-6


@pytest.mark.parametrize("model", ["series", "network"])
def test_a_solution_is_a_differentiable_module(model, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "fields-v2" / model, tmp_path / "run")
    solution = pickle.loads(pickle.dumps(copy.deepcopy(palmette.Solution(run))))
    assert (solution.coordinates, solution.fields) == (["x", "t"], ["T"])
    points = torch.tensor([[[0.005, 100], [0.012, 550]]], dtype=torch.float64, requires_grad=True)
    (slopes,) = torch.autograd.grad(solution(points).sum(), points, create_graph=True)
    (bends,) = torch.autograd.grad(slopes[..., 0].sum(), points)
    excess = 5 * (50 * math.pi * points[..., 0]).sin() * (-3e-4 * math.pi**2 * points[..., 1]).exp()
    torch.testing.assert_close(solution(points)[..., 0], 293 + excess, atol=1e-3, rtol=0)
    torch.testing.assert_close(bends[..., 0], -((50 * math.pi) ** 2) * excess, atol=0, rtol=1e-2)
    assert torch.autograd.gradgradcheck(
        lambda p: solution(p * points.detach()), torch.ones_like(points).requires_grad_()
    )
    assert solution(points.float()).dtype == torch.float32
    with pytest.warns(UserWarning, match="extrapolated"):
        solution(points * 10)
    with pytest.raises(ValueError, match="must hold x, t"):
        solution(torch.zeros(3))
