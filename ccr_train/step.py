"""One training step: gradients, captured as a CUDA graph where possible, then the parts' updates."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ccr_train.critic import Critic
from ccr_train.data.batches import Batch, Plan
from ccr_train.devices import Machine
from ccr_train.losses import Context, PathLosses, autoencoder_losses, weighted
from ccr_train.model import FaceEditor
from ccr_train.recipe import LOSSES

REPORTED = (*LOSSES, "critic")
_SHARED, _CRITIC = "/shared", "/critic"  # no domain's name has a slash
_CRITIC_RATE = 1.25
_AVERAGE_DECAY = 0.999
_MAX_GRAPHS, _WARM_UP_RUNS = 64, 3
_FP16_SCALE, _FP16_GROWTH_STEPS = 2.0**10, 1000


class Part:
    """Weights that are updated together, or not at all: E and G, one domain, or the critic."""

    def __init__(self, live: nn.Module, averaged: nn.Module | None, adversarial: bool) -> None:
        self.parameters = list(live.requires_grad_().parameters())
        self._averaged = list(averaged.parameters()) if averaged is not None else []
        # One buffer at a fixed address, which a graph can write and a single all-reduce can average.
        self.gradient = self.parameters[0].new_zeros(sum(p.numel() for p in self.parameters))
        groups: dict[float, list[Tensor]] = {}
        offset = 0
        for name, parameter in live.named_parameters():
            parameter.grad = self.gradient.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
            # A critic would let a fast mapper collapse; a position map has far to go.
            slow, fast = (
                adversarial and name.startswith("mapper"),
                name.endswith("position") and not adversarial,
            )
            groups.setdefault(0.02 if slow else 10.0 if fast else 1.0, []).append(parameter)
        self.optimizer = torch.optim.Adam(
            [{"params": parameters, "factor": factor} for factor, parameters in groups.items()],
            betas=(0.0, 0.99) if adversarial else (0.9, 0.99),
            fused=True,
        )
        self.usual_norm, self.updates = 0.0, 0

    @torch.no_grad()
    def update(self, rate: float, norm: float, loss_scale: float) -> None:
        """Clip the gradient to twice its running norm, step, and move the averaged weights."""
        clipped = min(norm, 2 * self.usual_norm) if self.usual_norm else norm
        self.usual_norm += (clipped - self.usual_norm) * (0.05 if self.usual_norm else 1)
        self.gradient.mul_(clipped / max(norm, 1e-30) / loss_scale)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        self.optimizer.step()
        self.updates += 1
        if self._averaged:
            decay = min(_AVERAGE_DECAY, self.updates / (self.updates + 15))
            torch._foreach_lerp_(self._averaged, self.parameters, 1 - decay)  # type: ignore[arg-type]

    def state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "norm": self.usual_norm, "updates": self.updates}

    def restore(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.usual_norm, self.updates = state["norm"], state["updates"]


class Stepper:
    """Trains one phase. Only its own parts have gradients, and only those on a step's path are updated."""

    def __init__(
        self,
        model: FaceEditor,
        averaged: FaceEditor,
        critic: Critic | None,
        context: Context,
        machine: Machine,
        capture: bool,
    ) -> None:
        self.model, self.context, self.machine = model, context, machine
        phase = context.phase
        self.critic = critic if phase.is_adversarial else None
        model.requires_grad_(False).zero_grad()
        self.parts = {
            name: Part(model.domain(name), averaged.domain(name), phase.is_adversarial)
            for name in phase.domains
        }
        if phase.stage == 1:
            live, mean = (nn.ModuleList([one.encoder, one.generator]) for one in (model, averaged))
            self.parts[_SHARED] = Part(live, mean, adversarial=False)
        if self.critic:
            self.parts[_CRITIC] = Part(self.critic, None, adversarial=True)
        self.loss_scale = _FP16_SCALE if machine.dtype == torch.float16 else 1.0
        self._steady_steps = 0
        self._scale = torch.ones((), device=machine.device)
        self._losses = torch.zeros(len(REPORTED), device=machine.device)
        self._capture = capture and machine.is_gpu
        self._graphs: dict[Plan, torch.cuda.CUDAGraph] = {}
        self._inputs: Batch = {}
        self._pool = torch.cuda.graph_pool_handle() if self._capture else None

    def step(self, plan: Plan, batch: Batch, rate: float) -> dict[str, float] | None:
        """The step's losses, the same in every process; None if it diverged, with nothing updated."""
        self._scale.fill_(self.loss_scale)
        self._run(plan, batch)
        parts = self._parts_of(plan)
        norms = [torch.linalg.vector_norm(self.machine.average(part.gradient)) for part in parts.values()]
        values = torch.cat([self.machine.average(self._losses), torch.stack(norms)]).tolist()
        losses = {name: value for name, value in zip(REPORTED, values, strict=False) if value}
        if not all(map(math.isfinite, values)):
            if self.loss_scale == 1 or not all(map(math.isfinite, losses.values())):
                return None
            self.loss_scale, self._steady_steps = self.loss_scale / 2, 0  # FP16 overflowed: skip the step
            return losses
        for (name, part), norm in zip(parts.items(), values[len(REPORTED) :], strict=True):
            part.update(
                rate * (_CRITIC_RATE if name == _CRITIC else 1), norm / self.loss_scale, self.loss_scale
            )
        self._steady_steps += 1
        if self.machine.dtype == torch.float16 and self._steady_steps % _FP16_GROWTH_STEPS == 0:
            self.loss_scale *= 2
        return losses

    def _parts_of(self, plan: Plan) -> dict[str, Part]:
        return {name: part for name, part in self.parts.items() if name in (*plan.path, _SHARED, _CRITIC)}

    def _run(self, plan: Plan, batch: Batch) -> None:
        for name, tensor in batch.items():
            if name not in self._inputs:
                self._inputs[name] = torch.empty_like(tensor, device=self.machine.device)
            self._inputs[name].copy_(tensor, non_blocking=True)
        inputs = {name: self._inputs[name] for name in batch}
        if self._capture and plan not in self._graphs and len(self._graphs) < _MAX_GRAPHS:
            self._graphs[plan] = self._captured(plan, inputs)
        if plan in self._graphs:
            self._graphs[plan].replay()
        else:
            self._gradients(plan, inputs)

    def _captured(self, plan: Plan, inputs: Batch) -> torch.cuda.CUDAGraph:
        """Graphs share one pool, and may replay in any order, since all that they keep lies outside it."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_RUNS):  # compiles and tunes; no weight changes
                self._gradients(plan, inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # The loader's threads pin memory meanwhile, which the default mode would count as an error.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            self._gradients(plan, inputs)
        return graph

    def _gradients(self, plan: Plan, batch: Batch) -> None:
        for part in self._parts_of(plan).values():
            part.gradient.zero_()
        if self.critic:
            self.critic.requires_grad_(False)
        with self.machine.autocast():
            path = PathLosses(self.model, plan, batch, self.context) if plan.path else None
            terms = path.compute(self.critic) if path else autoencoder_losses(self.model, batch, self.context)
            total = weighted(terms, self.context.phase)
        if total is not None and total.requires_grad:
            (total * self._scale).backward()
        if self.critic and path:
            self.critic.requires_grad_()
            with self.machine.autocast():
                terms["critic"] = path.critic_loss(self.critic, plan.penalty)
            (terms["critic"] * self._scale).backward()
        zero = torch.zeros_like(self._scale)
        self._losses.copy_(torch.stack([terms.get(name, zero).detach().float() for name in REPORTED]))

    def state(self) -> dict[str, Any]:
        parts = {name: part.state() for name, part in self.parts.items()}
        return {"parts": parts, "loss_scale": self.loss_scale, "steady_steps": self._steady_steps}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            part.restore(state["parts"][name])
        if self.machine.dtype == torch.float16:
            self.loss_scale, self._steady_steps = state["loss_scale"], state["steady_steps"]


def compile_modules(model: FaceEditor, critic: Critic | None) -> None:
    """Compile each network on its own, so that every path reuses the same few programs."""
    # One program per shape, precision and set of frozen weights: more than the default limit of 8.
    torch._dynamo.config.recompile_limit = 64
    modules: list[nn.Module] = [model.encoder, model.generator, *([critic] if critic else [])]
    for name in model.config.domains:
        modules += [model.domain(name).translator, model.domain(name).extractor]
    for module in modules:
        module.forward = _compiled(module.forward)


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Through a function of ours, because the compiler will not start in torch's own Sequential.forward.
    return torch.compile(lambda *inputs: forward(*inputs), dynamic=False)
