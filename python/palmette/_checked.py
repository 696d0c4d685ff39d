"""Refuses a torch that the extension would crash on."""

import torch
from _palmette_launcher import torch_mismatch

if problem := torch_mismatch(torch.__version__):
    raise ImportError(problem)
