"""Time training steps whose loss holds derivatives: through our back end, and in eager PyTorch.

PyTorch's own compiler cannot run these. Both sides use the same module and the same optimizer.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))  # `python -P` leaves that folder out.

from measure import LOSS_TOLERANCE
from worker import in_turns

Loss = Callable[[Callable[..., Tensor]], Tensor]


def mlp(widths: list[int], activation: type[nn.Module]) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def burgers(points: int = 4096, width: int = 64, depth: int = 4) -> tuple[nn.Module, Loss]:
    """A physics-informed network for Burgers' equation, u_t + u u_x = u_xx / (100 pi)."""
    inside, start = torch.rand(points, 2) * 2 - 1, torch.rand(points // 16, 2) * 2 - 1
    start[:, 1] = -1

    def loss(model: Callable[..., Tensor]) -> Tensor:
        xt = inside.detach().requires_grad_()
        u = model(xt)[:, 0]
        u_x, u_t = slope(u, xt).unbind(1)
        residual = u_t + u * u_x - slope(u_x, xt)[:, 0] / (100 * math.pi)
        mismatch = model(start)[:, 0] + torch.sin(math.pi * start[:, 0])
        return residual.square().mean() + mismatch.square().mean()

    return mlp([2, *[width] * depth, 1], nn.Tanh), loss


class Interaction(nn.Module):
    """A continuous-filter convolution, as in SchNet."""

    def __init__(self, width: int, basis: int) -> None:
        super().__init__()
        self.filter = mlp([basis, width, width], nn.SiLU)
        self.send = nn.Linear(width, width, bias=False)
        self.update = mlp([width, width, width], nn.SiLU)

    def forward(self, h: Tensor, edges: Tensor, basis: Tensor, envelope: Tensor) -> Tensor:
        messages = self.send(h).index_select(0, edges[0]) * self.filter(basis) * envelope
        return h + self.update(torch.zeros_like(h).index_add(0, edges[1], messages))


class Potential(nn.Module):
    """The energy of each atom, from the distances to its neighbours."""

    centres: Tensor

    def __init__(self, cutoff: float, width: int = 64, basis: int = 32, depth: int = 3) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.register_buffer("centres", torch.linspace(0, cutoff, basis))
        self.elements = nn.Embedding(10, width)
        self.interactions = nn.ModuleList(Interaction(width, basis) for _ in range(depth))
        self.head = mlp([width, width // 2, 1], nn.SiLU)

    def forward(self, elements: Tensor, positions: Tensor, edges: Tensor) -> Tensor:
        vectors = positions.index_select(0, edges[0]) - positions.index_select(0, edges[1])
        distances = vectors.norm(dim=1, keepdim=True)
        basis = torch.exp(-10 * (distances - self.centres).square())
        envelope = (torch.cos(distances * math.pi / self.cutoff) + 1) / 2
        h = self.elements(elements)
        for interaction in self.interactions:
            h = interaction(h, edges, basis, envelope)
        return self.head(h)


def forces(molecules: int = 32, atoms: int = 21, cutoff: float = 5.0) -> tuple[nn.Module, Loss]:
    """A message-passing network that learns energies and forces, on molecules of aspirin's size."""
    places = torch.randn(molecules, atoms, 3) * 1.6
    near = (torch.cdist(places, places) < cutoff) & ~torch.eye(atoms, dtype=torch.bool)
    molecule, receiver, sender = near.nonzero().T
    edges = torch.stack([sender, receiver]) + molecule * atoms
    elements = torch.randint(10, (molecules * atoms,))
    energies, pushes = torch.randn(molecules), torch.randn(molecules * atoms, 3)

    def loss(model: Callable[..., Tensor]) -> Tensor:
        positions = places.flatten(0, 1).requires_grad_()
        energy = model(elements, positions, edges).view(molecules, atoms).sum(1)
        force = -slope(energy, positions)
        return 0.01 * (energy - energies).square().mean() + (force - pushes).square().mean()

    return Potential(cutoff), loss


def training_step(model: nn.Module, loss: Loss, compiled: bool) -> Callable[[], float]:
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model, backend="opgraph") if compiled else model

    def step() -> float:
        optimizer.zero_grad()
        value = loss(forward)
        value.backward()
        optimizer.step()
        return value.item()

    return step


def main() -> None:
    print("| a step, in ms | opgraph | eager PyTorch | ratio |\n|---|--:|--:|--:|")
    for problem in (burgers, forces):
        torch.manual_seed(0)
        model, loss = problem()
        steps = [training_step(model, loss, compiled) for compiled in (True, False)]
        losses = [[step() for _ in range(4)] for step in steps]
        np.testing.assert_allclose(losses[0], losses[1], LOSS_TOLERANCE)
        ours, eager = in_turns(steps)
        print(f"| {problem.__name__} | {1e3 * ours:.3g} | {1e3 * eager:.3g} | {eager / ours:.2f} |")


if __name__ == "__main__":
    main()
