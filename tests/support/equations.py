"""Solving a PDE in a test."""

import palmette

LINE, STRIP = {"x": [0, 1]}, {"x": [0, 1], "t": [0, 1]}
SQUARE = {"x": [0, 1], "y": [0, 1]}
HEAT = {"domain": STRIP, "equation": "u_t = u_xx", "initial": "u = sin(pi*x)", "boundary": "u = 0"}
PLATE = {"domain": SQUARE, "equation": "laplace(u) = -1", "boundary": "u = 0"}


def train(folder, task, resume=False, **sections):
    settings = {"task": {"kind": "pde"} | task} | sections
    return palmette.train(None, folder / "run", settings=settings, force=not resume, resume=resume)
