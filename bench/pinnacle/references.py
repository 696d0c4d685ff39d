"""The data and reference solutions of PINNacle's problems, by classical methods. It runs in the peers' environment.

Each is solved at two resolutions. The finer is the reference, and their relative difference is its `check`.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy import cos, exp, pi, sin
from scipy import fft, sparse
from scipy.interpolate import LinearNDInterpolator, RegularGridInterpolator
from scipy.sparse.linalg import cg, splu
from scipy.spatial import Delaunay

Array = Any
Solver = Callable[[int, Array], Array]
SAMPLES = 2000
DISCS = [(0.5, 0.5, 0.2), (0.4, -0.4, 0.4), (-0.2, -0.7, 0.1), (-0.6, 0.5, 0.3)]
BALLS = [(0.4, 0.3, 0.6, 0.2), (0.6, 0.7, 0.6, 0.2), (0.2, 0.8, 0.7, 0.1), (0.6, 0.2, 0.3, 0.1)]
PIPES = [(x, y, 1.0) for x in (-4.0, 4.0) for y in (-9, -3, 3, 9)] + [(0, y, 1.0) for y in (-6, 0, 6)]
PIPES += [(x, y, 0.4) for x in (-3.2, 3.2) for y in (-6, 0, 6)]
HOLES: dict[str, list[Any]] = {"poisson2d-cg": DISCS, "poisson3d-cg": BALLS, "heat2d-cg": PIPES}
BLOCKS = np.random.default_rng(0).uniform([-1, -1, -1], [2, 1, 1], (5, 5, 3))  # log10 of a, and the two parts of f.


def grid(*axes: Array) -> Array:
    return np.meshgrid(*axes, indexing="ij")


def centres(low: float, high: float, n: int) -> Array:
    return low + (high - low) * (np.arange(n) + 0.5) / n


def at(axes: list[Array], values: Array, points: Array) -> Array:
    return RegularGridInterpolator(axes, values, bounds_error=False, fill_value=None)(points[:, : len(axes)])


def distance(balls: list[Any], *x: Array) -> Array:
    return np.min([np.sqrt(sum((a - c) ** 2 for a, c in zip(x, b, strict=False))) - b[-1] for b in balls], 0)


def second(n: int, h: float, ghost: float) -> Any:
    """The second difference on cells, where the value beyond an end is `ghost` times the last."""
    return sparse.diags([1.0, np.r_[ghost - 2, np.full(n - 2, -2.0), ghost - 2], 1.0], [-1, 0, 1], (n, n)) / h**2


def laplacian(n: int, h: float, ghost: float) -> Any:
    return sparse.kronsum(second(n, h, ghost), second(n, h, ghost))


def waves(x: Array, y: Array, most: int, decay: float, period: float, by: tuple[int, int] = (0, 0)) -> Array:
    """A Gaussian random field of unit variance on the grid of x and y, or its derivative."""
    k = np.arange(-most, most + 1)
    sizes = np.maximum(np.hypot(*grid(k, k)), 1) ** -decay
    sizes[most, most] = 0
    weights = np.random.default_rng(1).normal(size=(*sizes.shape, 2)) @ [1, 1j] * sizes / np.linalg.norm(sizes)
    w = 2j * pi * k / period
    return ((w ** by[0] * exp(np.outer(x, w))) @ weights @ (w ** by[1] * exp(np.outer(y, w))).T).real


def coefficient(x: Array, y: Array) -> Array:
    return exp(waves(x, y, 32, 2, 2.5) / 2)


def potential(x: Array, y: Array, by: tuple[int, int] = (0, 0)) -> Array:
    return waves(x, y, 4, 1, 4, by) / 6


def in_time(points: Array, step: float, advance: Callable[[float], Callable[[Array], Array]]) -> Array:
    """`advance` takes a step from a time, and returns the solution after it."""
    steps = np.rint(points[:, -1] / step)
    found: dict[int, Array] = {}
    for i in range(int(steps.max())):
        solution, rows = advance(i * step), np.flatnonzero(steps == i + 1)
        found |= dict(zip(rows, solution(points[rows]) if len(rows) else [], strict=True))
    return np.array([found[row] for row in range(len(points))])


def burgers2d(n: int, points: Array) -> Array:
    """The Cole-Hopf formula, which holds since the first state is a gradient."""
    found = []
    for x, y, t in points:
        way = np.arange(-2.5 * t - 0.1, 2.5 * t + 0.1, 1 / n)
        power = -(potential(x - way, y - way) + np.add.outer(way**2, way**2) / (2 * t)) / 0.002
        weights = exp(np.maximum(power - power.max(), -100))
        found.append([way @ weights.sum(axis) / weights.sum() / t for axis in (1, 0)])
    return np.array(found)


def poisson2d_cg(n: int, points: Array) -> Array:
    """Differences whose arms end on the discs (Gibou et al. 2002)."""
    line, h = np.linspace(-1, 1, n + 1), 2 / n
    x, y = grid(line, line)
    gap = distance(DISCS, x, y)
    fixed = np.where(np.maximum(abs(x), abs(y)) > 1 - h / 2, 0.2, np.where(gap < 1e-9, 1, np.nan))
    free, number = np.isnan(fixed), np.arange(x.size).reshape(x.shape)
    rows, own, source = (
        number[free],
        np.full(free.sum(), 64.0),
        (10 * (17 + x**2 + y**2) * sin(pi * x) * sin(4 * pi * y))[free],
    )
    matrix = sparse.csr_array((x.size, x.size))
    for shift, axis in ((1, 0), (-1, 0), (1, 1), (-1, 1)):
        other, beyond, value = (np.roll(a, shift, axis)[free] for a in (number, gap, fixed))
        weight = np.where(beyond < 0, 1 - beyond / gap[free], 1) / h**2
        own, source = own + weight, source + weight * np.nan_to_num(value)
        matrix += sparse.csr_array((-weight, (rows, other)), matrix.shape)
    fixed[free] = splu((matrix[rows][:, rows] + sparse.diags(own)).tocsc(), "MMD_AT_PLUS_A").solve(source)
    return at([line, line], fixed, points)


def poisson3d_cg(n: int, points: Array) -> Array:
    """Finite volumes, in which each cell and face counts by its share outside the balls."""
    line = centres(0, 1, n)
    x, y, z = grid(line, line, line)

    def share(*axes: Array) -> Array:
        return np.clip(0.5 + n * distance(BALLS, *grid(*axes)), 1e-3 / n, 1).ravel()

    a, b, c, r = sin(pi * x), sin(10 * pi * y), sin(5 * pi * z), x**2 + y**2 + z**2
    source = (20 * exp(a + b + c) * (r - 1) / (r + 1) + 100 * a * b * c).ravel() * share(line, line, line)
    matrix = sparse.diags(np.where(z < 0.5, 64.0, 100).ravel() * share(line, line, line))
    for axis in range(3):
        factors = [
            sparse.diags([-n, n], [0, 1], (n - 1, n), dtype=float) if i == axis else sparse.eye(n) for i in range(3)
        ]
        slope = sparse.kron(sparse.kron(factors[0], factors[1]), factors[2], "csr")
        faces = share(*(line[:-1] + 0.5 / n if i == axis else line for i in range(3)))
        matrix += slope.T @ sparse.diags(faces) @ slope
    u, _ = cg(matrix.tocsr(), source, rtol=1e-7, M=sparse.diags(1 / matrix.diagonal()))
    return at([line] * 3, u.reshape(x.shape), points)


def poisson2d_ms(n: int, points: Array) -> Array:
    line, h = centres(-10, 10, n), 20 / n
    x, y = grid(line + 10, line + 10)
    a, level, bump = np.moveaxis(BLOCKS[(x // 4).astype(int), (y // 4).astype(int)], -1, 0)
    source = (level + bump * abs(sin(pi * x / 4) * sin(pi * y / 4))) / 10**a
    u = splu(-laplacian(n, h, (2 - h) / (2 + h)).tocsc(), "MMD_AT_PLUS_A").solve(source.ravel())
    return at([line, line], u.reshape(n, n), points)


def heat2d_vc(n: int, points: Array) -> Array:
    """Crank-Nicolson."""
    line, step, u = centres(0, 1, n), 0.01, np.zeros(n * n)
    half = step / 2 * sparse.diags(coefficient(line, line).ravel()) @ laplacian(n, 1 / n, -1)
    factor, source = (
        splu((sparse.eye(n * n) - half).tocsc(), "MMD_AT_PLUS_A"),
        np.outer(sin(pi * line), sin(5 * pi * line)),
    )

    def advance(t: float) -> Callable[[Array], Array]:
        u[:] = factor.solve(u + half @ u + 100 * step * source.ravel() * (sin(pi * t) + sin(pi * (t + step))))
        return lambda some: at([line, line], u.reshape(n, n), some)

    return in_time(points, step, advance)


def heat2d_cg(n: int, points: Array) -> Array:
    """Linear elements with lumped masses, n of them to a unit of length, and BDF2."""
    x, y = (a.ravel() for a in grid(np.linspace(-8, 8, 16 * n + 1), np.linspace(-12, 12, 24 * n + 1)))
    kept, on_wall = distance(PIPES, x, y) > 0.6 / n, ((abs(x) == 8) | (abs(y) == 12)) / n
    parts = [np.column_stack([x, y, on_wall, np.full(x.size, 0.1)])[kept]]  # With a share of the edge, and its heat.
    for a, b, r in PIPES:
        turns = centres(0, 2 * pi, int(8 * r * n))
        share, outside = np.full_like(turns, 2 * pi * r / turns.size), np.full_like(turns, 5 if r == 1 else 1)
        parts.append(np.column_stack([a + r * cos(turns), b + r * sin(turns), share, outside]))
    nodes, edge, outside = np.split(np.vstack(parts), [2, 3], 1)
    mesh = Delaunay(nodes)
    cells = mesh.simplices[distance(PIPES, *nodes[mesh.simplices].mean(1).T) > 0]
    sides = np.roll(nodes[cells], 1, 1) - np.roll(nodes[cells], -1, 1)
    areas = abs(np.linalg.det(sides[:, :2])) / 2
    entries = (sides @ sides.transpose(0, 2, 1) / (4 * areas[:, None, None])).ravel()
    stiffness = sparse.coo_array((entries, (cells.repeat(3, 1).ravel(), np.tile(cells, 3).ravel())))
    step = 0.1 / n
    mass = np.bincount(cells.ravel(), areas.repeat(3) / 3) / step
    first, later = (splu((stiffness + sparse.diags(k * mass + edge[:, 0])).tocsc(), "MMD_AT_PLUS_A") for k in (1, 1.5))
    states = [np.zeros(len(nodes))] * 2

    def advance(t: float) -> Callable[[Array], Array]:
        source = mass * (2 * states[1] - states[0] / 2) + (edge * outside)[:, 0]
        states[:] = states[1], (later if t else first).solve(source)
        return lambda some: LinearNDInterpolator(mesh, states[1])(some[:, :2])

    return in_time(points, step, advance)


def gray_scott(n: int, points: Array) -> Array:
    """A Fourier series, and the classical Runge-Kutta rule."""
    (x, y), step = grid(*[np.arange(n) * 2 / n - 1] * 2), 1 / (n // 128)
    kx, ky = pi * fft.fftfreq(n, 1 / n), pi * fft.rfftfreq(n, 1 / n)
    diffusion = np.multiply.outer([-1e-5, -5e-6], np.add.outer(kx**2, ky**2))
    seeds = [exp(-80 * ((x + a) ** 2 + (y + 0.4 * a) ** 2)) for a in (0.05, -0.05)]
    state = fft.rfft2([1 - seeds[0], seeds[1]])

    def change(w: Array) -> Array:
        u, v = fft.irfft2(w)
        return step * (diffusion * w + fft.rfft2([0.04 * (1 - u) - u * v * v, u * v * v - 0.1 * v]))

    def values(some: Array) -> Array:
        along_y = exp(1j * np.outer(some[:, 1] + 1, ky)) * np.where(ky > 0, 2, 1)
        return ((exp(1j * np.outer(some[:, 0] + 1, kx)) @ state) * along_y).sum(2).real.T / n**2

    def advance(_: float) -> Callable[[Array], Array]:
        a = change(state)
        b = change(state + a / 2)
        c = change(state + b / 2)
        state[:] += (a + 2 * b + 2 * c + change(state + c)) / 6
        return values

    return in_time(points, step, advance)


def heat2d_lt(n: int, points: Array) -> Array:
    """A sine series, and the classical Runge-Kutta rule with an integrating factor."""
    line, k, step = np.arange(1, n) / n, pi * np.arange(1, n), 0.2 / (n // 24)
    decay, shape = (
        exp(-0.001 * np.add.outer(k**2, k**2) * step / 2),
        5 * np.outer(sin(4 * pi * line), sin(2 * pi * line)),
    )
    u = fft.dstn(np.outer(sin(4 * pi * line), sin(3 * pi * line)), 1)

    def change(t: float, v: Array) -> Array:
        return step * (1 + 2 * sin(pi * t / 4)) * fft.dstn(shape * sin(fft.idstn(v, 1) ** 2), 1)

    def advance(t: float) -> Callable[[Array], Array]:
        a = change(t, u)
        b = change(t + step / 2, decay * (u + a / 2))
        c = change(t + step / 2, decay * u + b / 2)
        u[:] = decay * (decay * (u + a / 6) + (b + c) / 3) + change(t + step, decay * (decay * u + c)) / 6
        return lambda some: ((sin(np.outer(some[:, 0], k)) @ u) * sin(np.outer(some[:, 1], k))).sum(1) / n**2

    return in_time(points, step, advance)


def wave2d_cg(n: int, points: Array) -> Array:
    """Leapfrog."""
    line, step = centres(-1, 1, n), 0.4 / n
    matrix = (step**2 * sparse.diags(coefficient(line, line).ravel()) @ laplacian(n, 2 / n, 1)).tocsr()
    u = exp(-np.add.outer((line + 0.5) ** 2, line**2) / 0.18).ravel()
    change = -(matrix @ u) / 2

    def advance(_: float) -> Callable[[Array], Array]:
        change[:] += matrix @ u
        u[:] += change
        return lambda some: at([line, line], u.reshape(n, n), some)

    return in_time(points, step, advance)


def wave2d_ms(n: int, points: Array) -> Array:
    """The formula g that wave2d-ms gives as exact has g_tt - g_xx - 2 g_yy = -2 pi^2 g, so it is no solution. The true
    one adds the modes that this rest drives."""
    x, y, t = points.T[:, :, None]
    m = np.arange(1, n)
    u = (sin(pi * x) * np.sinh(pi * y) + np.sinh(3 * pi * x) * sin(2 * pi * y)) * cos(pi * t)
    for a, squares, modes in (
        (pi, 1 + 2 * m**2, sin(pi * x) * sin(pi * m * y)),
        (3 * pi, m**2 + 8, sin(pi * m * x) * sin(2 * pi * y)),
    ):
        sines = 2 * m * pi * (-1.0) ** (m + 1) * np.sinh(a) / (a**2 + (m * pi) ** 2)  # Of sinh(a s) on [0, 1].
        u += (2 * sines / (squares - 1) * (cos(pi * t) - cos(pi * np.sqrt(squares) * t)) * modes).sum(1)[:, None]
    return u


def ns2d_lt(n: int, points: Array) -> Array:
    """A staggered grid, Adams-Bashforth steps, and a projection by cosine transforms."""
    h, step, x, y = 1 / n, 0.1 / (n * n // 16), centres(0, 2, 2 * n), centres(0, 1, n)
    x_faces, y_faces = np.linspace(0, 2, 2 * n + 1), np.linspace(0, 1, n + 1)
    u, v, earlier = np.zeros((2 * n + 1, n)), np.zeros((2 * n, n + 1)), [0, 0]
    values = np.add.outer(sin(pi * (np.arange(2 * n) + 0.5) / (4 * n)) ** 2, sin(pi * np.arange(n) / (2 * n)) ** 2)

    def rate(w: Array, along_x: Array, along_y: Array) -> Array:
        flow = along_x * (w[2:, 1:-1] - w[:-2, 1:-1]) + along_y * (w[1:-1, 2:] - w[1:-1, :-2])
        return (np.diff(w[:, 1:-1], 2, 0) + np.diff(w[1:-1], 2, 1)) / h**2 / 100 - flow / (2 * h)

    def mean(w: Array) -> Array:
        return (w[1:, 1:] + w[:-1, 1:] + w[1:, :-1] + w[:-1, :-1]) / 4

    def advance(t: float) -> Callable[[Array], Array]:
        wide_u, wide_v = np.vstack([u, u[-2]]), np.vstack([-v[0], v, -v[-1]])
        rates = [
            rate(np.column_stack([-wide_u[:, 0], wide_u, -wide_u[:, -1]]), u[1:], mean(wide_v)[1:]),
            rate(wide_v, mean(u), v[:, 1:-1]) - np.outer(sin(pi * x), sin(pi * y_faces[1:-1])) * sin(pi * t),
        ]
        u[1:] += step * (1.5 * rates[0] - 0.5 * earlier[0])
        v[:, 1:-1] += step * (1.5 * rates[1] - 0.5 * earlier[1])
        earlier[:], u[0] = rates, sin(pi * y) * sum(sin(k * pi * (t + step)) for k in (1, 3, 5))
        source = fft.dct(fft.dct((np.diff(u, 1, 0) + np.diff(v, 1, 1)) / step, 4, axis=0), 2)
        p = fft.idct(fft.idct(-source * h / (4 * values), 2), 4, axis=0)
        u[1:] -= step / h * np.diff(np.vstack([p, -p[-1]]), 1, 0)
        v[:, 1:-1] -= step / h * np.diff(p, 1, 1)
        parts = (([x_faces, y], u), ([x, y_faces], v), ([x, y], p))
        return lambda some: np.column_stack([at(axes, own, some) for axes, own in parts])

    return in_time(points, step, advance)


# The solver, its two resolutions, the columns, and the ends of each coordinate.
PROBLEMS: dict[str, tuple[Solver, int, int, str, list[tuple[float, float]]]] = {
    "burgers2d": (burgers2d, 70, 100, "x,y,t,u,v", [(0, 4), (0, 4), (0.1, 1)]),
    "poisson2d-cg": (poisson2d_cg, 300, 600, "x,y,u", [(-1, 1)] * 2),
    "poisson3d-cg": (poisson3d_cg, 70, 110, "x,y,z,u", [(0, 1)] * 3),
    "poisson2d-ms": (poisson2d_ms, 200, 400, "x,y,u", [(-10, 10)] * 2),
    "heat2d-vc": (heat2d_vc, 128, 224, "x,y,t,u", [(0, 1), (0, 1), (0.1, 5)]),
    "heat2d-cg": (heat2d_cg, 8, 16, "x,y,t,u", [(-8, 8), (-12, 12), (0.1, 3)]),
    "gray-scott": (gray_scott, 200, 300, "x,y,t,u,v", [(-1, 1), (-1, 1), (1, 200)]),
    "heat2d-lt": (heat2d_lt, 144, 216, "x,y,t,u", [(0, 1), (0, 1), (0.2, 100)]),
    "wave2d-cg": (wave2d_cg, 160, 320, "x,y,t,u", [(-1, 1), (-1, 1), (0.1, 5)]),
    "wave2d-ms": (wave2d_ms, 150, 300, "x,y,t,u", [(0, 1), (0, 1), (0.001, 100)]),
    "ns2d-lt": (ns2d_lt, 40, 64, "x,y,t,u,v,p", [(0, 2), (0, 1), (0.1, 5)]),
}


def save(path: Path, header: str, *columns: Array) -> str:
    np.savetxt(path, np.column_stack(columns), delimiter=",", header=header, comments="")
    return str(path)


def data(name: str, folder: Path) -> dict[str, str]:
    """The settings that complete a config. The random fields are drawn here, in the manner of PINNacle's own."""

    def table(key: str, line: Array, values: Array) -> dict[str, str]:
        columns = (a.ravel() for a in (*grid(line, line), values))
        return {f"task.tables.{key}": save(folder / f"{name}-{key}.csv", f"x,y,{key}", *columns)}

    def by_block(formula: Callable[..., str]) -> str:
        place = "({} <= x < {} and {} <= y < {})".format
        ends = [-11, -6, -2, 2, 6, 11]
        return "+".join(
            f"{place(*ends[i : i + 2], *ends[j : j + 2])}*({formula(*BLOCKS[i, j])})" for i, j in np.ndindex(5, 5)
        )

    if name == "burgers2d":
        line = np.linspace(0, 4, 161)
        return table("U", line, potential(line, line, (1, 0))) | table("V", line, potential(line, line, (0, 1)))
    if name in ("heat2d-vc", "wave2d-cg"):
        line = np.linspace(0 if name == "heat2d-vc" else -1, 1, 256)
        return table("a" if name == "heat2d-vc" else "c", line, coefficient(line, line))
    if name == "poisson2d-ms":
        return {
            "task.constants.a": by_block(lambda a, *_: f"10^({a})"),
            "task.constants.f": by_block(lambda _, level, bump: f"{level} + {bump}*bump"),
            "task.constants.bump": "abs(cos(pi*x/4)*cos(pi*y/4))",
        }
    if name == "heat-inv":
        random = np.random.default_rng(0)
        x, y, t = random.uniform([-1, -1, 0], 1, (2500, 3)).T
        u = exp(-t) * sin(pi * x) * sin(pi * y) + random.normal(0, 0.1, 2500)
        return {"task.measurements": save(folder / "heat-inv.csv", "x,y,t,u", x, y, t, u)}
    return {"task.exact": ""} if name == "wave2d-ms" else {}


def main(name: str, place: str) -> None:
    folder = Path(place)
    found: dict[str, Any] = {"settings": data(name, folder)}
    if name in PROBLEMS:
        solver, coarse, fine, header, ends = PROBLEMS[name]
        points = np.random.default_rng(0).uniform(
            [low for low, _ in ends], [high for _, high in ends], (SAMPLES, len(ends))
        )
        if ",t," in header:
            points[:, -1] = np.rint(points[:, -1] / ends[-1][0]) * ends[-1][0]
        if name in HOLES:
            points = points[distance(HOLES[name], *points.T[: len(HOLES[name][0]) - 1]) > 0.01]
        rough, start = solver(coarse, points), time.perf_counter()
        values = solver(fine, points)
        found |= {
            "seconds": time.perf_counter() - start,
            "check": np.linalg.norm(values - rough) / np.linalg.norm(values),
        }
        found["settings"]["task.reference"] = save(folder / f"{name}-reference.csv", header, points, values)
    (folder / f"{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
