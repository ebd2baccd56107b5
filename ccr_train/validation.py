"""Scores the averaged model on held-out faces, to choose the best checkpoint and to notice a collapse."""

from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ccr_train.data.batches import Sampler, draw_plan
from ccr_train.data.pictures import Pixels
from ccr_train.devices import Machine
from ccr_train.losses import Context, PathLosses, autoencoder_losses, weighted
from ccr_train.model import FaceEditor, to_faces, to_tensor

_PROBE_FACES, _PROBE_SIDE, _RIDGE = 900, 32, 0.3
_SHEET_FACES = 8
_BATCHES, _LARGEST_BATCH = 6, 16


class Probe:
    """A linear classifier on thumbnails.

    Doing nothing is perfectly consistent and reversible, so the score must also ask whether the edit
    happened. The judge may not answer that, or choosing checkpoints by it would flatter its figures.
    """

    def __init__(self, sampler: Sampler, domain: str) -> None:
        faces, choices = sampler.faces, len(sampler.config.domains[domain])
        random, each = np.random.default_rng(0), min(_PROBE_FACES // choices, len(sampler.rows))
        rows = [random.choice(faces.rows_of(domain, code, sampler.rows), each) for code in range(choices)]
        chunks = np.array_split(np.concatenate(rows), min(each, 32))
        features = torch.cat([self._thumbnails(to_tensor(torch.from_numpy(faces.pixels[c]))) for c in chunks])
        self._centre = features.mean(0)
        features = features - self._centre
        wanted = torch.eye(choices).repeat_interleave(each, 0) - 1 / choices
        gram = features @ features.T
        ridge = (_RIDGE * gram.diagonal().mean() + 1e-3) * torch.eye(len(gram))
        self._weights = features.T @ torch.linalg.solve(gram + ridge, wanted)

    @staticmethod
    def _thumbnails(pictures: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(pictures.float(), _PROBE_SIDE).flatten(1).cpu()

    def miss(self, pictures: Tensor, attribute: int) -> float:
        """0 if every picture clearly has the attribute; about 1 - 1/attributes for unedited faces."""
        scores = (self._thumbnails(pictures) - self._centre) @ self._weights + 1 / self._weights.shape[1]
        return float((1 - scores[:, attribute]).clamp(0, 1).mean())


class Validator:
    def __init__(
        self, training: Sampler, held_out: Sampler, context: Context, machine: Machine, batch: int
    ) -> None:
        self._context, self._machine = context, machine
        phase, order = context.phase, list(held_out.config.domains)
        self._probes = {name: Probe(training, name) for name in phase.domains}
        plans = [draw_plan(phase, order, 0, step) for step in range(max(_BATCHES, len(phase.domains)))]
        count = min(batch, _LARGEST_BATCH)
        self._batches = [(plan, held_out.draw(phase, plan, count, [i])) for i, plan in enumerate(plans)]
        classes = [
            held_out.faces.rows_of(name, code, held_out.rows)
            for name in phase.domains
            for code in range(len(held_out.config.domains[name]))
        ]
        in_turn = (
            row for rows in zip_longest(*classes or [held_out.rows]) for row in rows if row is not None
        )
        shown = list(dict.fromkeys(in_turn))[: 4 * _SHEET_FACES if machine.is_gpu else _SHEET_FACES]
        self._faces = torch.from_numpy(held_out.faces.pixels[shown]).to(machine.device)

    @torch.no_grad()
    def check(self, model: FaceEditor) -> tuple[dict[str, float], dict[str, Pixels]]:
        """The figures, whose `score` is better when lower, and the columns of a sample sheet."""
        values: dict[str, list[float]] = {}
        for plan, host_batch in self._batches:
            batch = {name: tensor.to(self._machine.device) for name, tensor in host_batch.items()}
            if plan.path:
                terms = PathLosses(model, plan, batch, self._context).compute(critic=None)
            else:
                terms = autoencoder_losses(model, batch, self._context)
            # The anchor is zero for the starting weights, which would win for that alone.
            total = weighted(
                {name: term for name, term in terms.items() if name != "anchor"}, self._context.phase
            )
            for name, value in (terms | {"score": torch.zeros(()) if total is None else total}).items():
                values.setdefault(name, []).append(float(value))
        figures = {name: float(np.mean(each)) for name, each in values.items()}
        pictures, misses = self._samples(model)
        if misses:
            figures["miss"] = float(np.mean(misses))
            figures["score"] += 2 * figures["miss"]
        return figures, {name: to_faces(p[:_SHEET_FACES]).cpu().numpy() for name, p in pictures.items()}

    def _samples(self, model: FaceEditor) -> tuple[dict[str, Tensor], list[float]]:
        source = to_tensor(self._faces)
        latent = chained = model.encoder(source)
        pictures, misses = {"source": source, "no edit": model.generator(latent)}, []
        noise = torch.randn(len(source), model.config.noise_dim, generator=torch.Generator().manual_seed(0))
        path = [name for name in model.config.domains if name in self._probes]
        for name in path:
            domain, attributes = model.domain(name), model.config.domains[name]
            for code, attribute in enumerate(attributes):
                one_hot = torch.eye(len(attributes))[[code] * len(source)]
                style = domain.mapper(noise.to(source.device), one_hot.to(source.device))
                pictures[f"{name}={attribute}"] = edited = model.generator(domain(latent, style))
                misses.append(self._probes[name].miss(edited, code))
            chained = domain(chained, style)
        if len(path) > 1:
            pictures["all"] = model.generator(chained)
        for name in reversed(path):
            chained = model.domain(name)(chained, model.domain(name).extractor(source))
        return pictures | ({"reversed": model.generator(chained)} if path else {}), misses
