"""The losses of each stage. docs/training.md gives their equations.

Nothing here reads a value back from the device or draws a random number, so a step can be captured.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ccr_train.critic import Critic, critic_view
from ccr_train.data.batches import PENALTY_INTERVAL, Batch, Plan
from ccr_train.model import FaceEditor, fuse, to_tensor
from ccr_train.pairs import paste, recolour, resized, shade, widened
from ccr_train.recipe import Phase

Terms = dict[str, Tensor]

_PENALTY_WEIGHT = 0.6
_WRONG_ATTRIBUTE_WEIGHT = 0.5
_STYLE_PULL = 0.02  # within the pairs loss: keeps sampled and extracted styles in one space


@dataclass(frozen=True)
class Context:
    """What the losses need besides the model and the batch."""

    phase: Phase
    start: FaceEditor  # the model as the phase found it
    learned: Collection[str]  # the domains that `start` could already edit
    pairs: Mapping[str, str]  # each domain's kind of composite
    deviation: float  # of the latent
    identity: nn.Module | None = None


@dataclass(frozen=True)
class Judged:
    """One domain's real and edited pictures, for the critic's own loss."""

    domain: str
    real: Tensor
    fake: Tensor


def _l1(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() - b.float()).abs().mean()


def autoencoder_losses(model: FaceEditor, batch: Batch, context: Context) -> Terms:
    """Stage 1. Blended latents must give blended pictures, or edits would show the latent's cells."""
    pictures = to_tensor(batch["crops"])
    latent = model.encoder(pictures).float()
    blend, count = 3 * batch["blend"] - 1, len(batch["blend"])

    def mixed(values: Tensor) -> Tensor:
        share = resized(blend, values).clamp(0, 1)
        return torch.cat([torch.lerp(values[:count], values[-count:], share), values[count:]])

    decoded, wanted = model.generator(mixed(latent)), mixed(pictures)
    terms = {"reconstruction": _l1(decoded, wanted)}
    if context.identity:
        features = context.identity(decoded).float(), context.identity(wanted).float()
        terms["identity"] = 1 - functional.cosine_similarity(*features).mean()
    return terms


class PathLosses:
    """Stages 2 and 3: the losses along one path, which in stage 2 has a single step."""

    def __init__(self, model: FaceEditor, plan: Plan, batch: Batch, context: Context) -> None:
        self.model, self.path, self.batch, self.context = model, plan.path, batch, context
        self.weights = context.phase.weights
        self.trained = [name for name in plan.path if name in context.phase.domains]
        self.fixed_order = tuple(name for name in model.config.domains if name in plan.path)
        self.judged: list[Judged] = []
        self._terms: dict[str, list[Tensor]] = {}
        self._noises: dict[str, Tensor] = {}
        self._style_gaps: dict[str, Tensor] = {}
        self.source = self._pictures("faces")
        self.donors = {name: self._pictures(f"{name}/donor") for name in self.trained}
        self.styles = {name: self._choose_style(name) for name in plan.path}
        self.latents = [model.encoder(self.source).float()]

    def compute(self, critic: Critic | None) -> Terms:
        for name in self.path:
            self._forward_step(name)
        if "pairs" in self.weights:
            self._pairs()
        if "anchor" in self.weights:
            self._anchor()
        if "consistency" in self.weights and len(self.path) > 1:
            self._consistency()
        end = self.latents[-1]
        if "adversarial" in self.weights or "style" in self.weights:
            end = self._through_pixels(critic)
        if "reconstruction" in self.weights or "reversibility" in self.weights:
            self._backward_steps(end)
        return {name: torch.stack(values).mean() for name, values in self._terms.items()}

    def _add(self, loss: str, value: Tensor) -> None:
        if loss in self.weights:
            self._terms.setdefault(loss, []).append(value)

    def _distance(self, a: Tensor, b: Tensor) -> Tensor:
        return _l1(a, b) / self.context.deviation

    def _flipped(self, values: Tensor) -> Tensor:
        return torch.where(self.batch["flip"][:, None, None, None], values.flip(3), values)

    def _pictures(self, key: str) -> Tensor:
        return self._flipped(to_tensor(self.batch[key])).contiguous(memory_format=torch.channels_last)

    def _region(self, name: str, key: str = "region") -> Tensor | None:
        levels = self.batch.get(f"{name}/{key}")
        return None if levels is None else self._flipped(levels[:, None].float() / 255)

    def _one_hot(self, name: str) -> Tensor:
        target = self.batch[f"{name}/target"]
        choices = torch.arange(len(self.model.config.domains[name]), device=target.device)
        return (target[:, None] == choices).float()

    def _choose_style(self, name: str) -> Tensor:
        noises = self.batch[f"{name}/noise"]
        self._noises[name] = noises[:, 0]
        if name in self.trained and "pairs" in self.weights:
            # Each donor teaches the noise whose style is nearest its own, so seeds differ as donors do.
            domain, (count, tries, _) = self.model.domain(name), noises.shape
            with torch.no_grad():
                extracted = domain.extractor(self.donors[name])
                one_hot = self._one_hot(name)[:, None].expand(-1, tries, -1).flatten(0, 1)
                tried = domain.mapper(noises.flatten(0, 1), one_hot).view(count, tries, -1)
                nearest = (tried * extracted[:, None]).sum(2).argmax(1)
            self._noises[name] = noises.gather(1, nearest[:, None, None].expand(-1, 1, noises.shape[2]))[:, 0]
        return self._style(self.model, name)

    def _style(self, model: FaceEditor, name: str) -> Tensor:
        domain = model.domain(name)
        sampled: Tensor = domain.mapper(self._noises[name], self._one_hot(name))
        if name not in self.trained:
            return sampled
        extracted = domain.extractor(self.donors[name])
        if model is self.model:
            # One way only: free to meet anywhere, both would settle on a single style for every attribute.
            self._style_gaps[name] = _l1(sampled.detach(), extracted)
        return torch.where(self.batch[f"{name}/referenced"][:, None], extracted, sampled)

    def _forward_step(self, name: str) -> None:
        before = self.latents[-1]
        maps = self.model.domain(name).translator(before, self.styles[name])
        self.latents.append(after := fuse(before, maps))
        if (region := self._region(name)) is None:
            return
        region = resized(region, before)
        outside = 1 - widened(region, 1)
        self._add("outside", self._distance(after * outside, before * outside))
        if getattr(self.model.config, "fusion", None) in ("full", "attention"):
            self._add("attention", functional.binary_cross_entropy_with_logits(-maps[0].float(), region))

    def _pairs(self) -> None:
        for name, before, after in zip(self.path, self.latents, self.latents[1:], strict=False):
            if (region := self._region(name)) is not None:
                with torch.no_grad():
                    wanted = self._composite(name, before, region)
                # Squared, so that the few channels that show most are not lost in the donors' fine detail.
                error = ((after - wanted).square().mean() + 1e-8).sqrt() / self.context.deviation
                self._add("pairs", error + _STYLE_PULL * self._style_gaps[name])

    def _composite(self, name: str, before: Tensor, region: Tensor) -> Tensor:
        """The latent of a composited target."""
        model, start, donor = self.model, self.context.start, self.donors[name]
        base, kind = before, self.context.pairs[name]
        if kind == "recolour" and name in self.context.learned:
            base = start.domain(name)(before, self._style(start, name))  # only its colour needs mending
        is_source = base is self.latents[0]
        picture = self.source if is_source else model.generator(base).float()
        changes = (self.batch[f"{name}/target"] != self.batch[f"{name}/source"])[:, None, None, None]
        if kind == "recolour":
            donor_region = self._region(name, "donor_region")
            assert donor_region is not None
            composite = recolour(picture, region, donor, donor_region)
        elif kind == "paste":
            composite = paste(picture, region * changes, donor)
        else:
            typical = (self._pictures(f"{name}/typical_{key}") for key in ("source", "target"))
            composite = shade(picture, region * changes, *typical)
        wanted: Tensor = model.encoder(composite).float()
        return wanted if is_source else base + wanted - model.encoder(picture).float()

    def _anchor(self) -> None:
        """Single edits, and paths in the fixed order, stay as the phase found them."""
        start, wanted = self.context.start, self.latents[0]
        for index, name in enumerate(self.path if self.path == self.fixed_order else self.path[:1]):
            with torch.no_grad():
                wanted = start.domain(name)(wanted, self._style(start, name))
            self._add("anchor", self._distance(self.latents[index + 1], wanted))

    def _consistency(self) -> None:
        """Other orders move towards the fixed one, which is what a canvas shows."""
        in_order = self.path == self.fixed_order
        other = self.latents[0]
        with torch.set_grad_enabled(in_order and torch.is_grad_enabled()):
            for name in reversed(self.path) if in_order else self.fixed_order:
                other = self.model.domain(name)(other, self.styles[name])
        end = self.latents[-1]
        self._add("consistency", self._distance(end.detach() if in_order else end, other))

    def _through_pixels(self, critic: Critic | None) -> Tensor:
        """The losses on the edited picture; returns its latent."""
        edited = self.model.generator(self.latents[-1]).float()
        jitter = self.batch["jitter"]
        for name in self.trained:
            if "style" in self.weights:
                found = self.model.domain(name).extractor(edited)
                self._add("style", _l1(found, self.styles[name].detach()))
            if critic and "adversarial" in self.weights:
                fake = critic_view(edited, self._region(name), jitter[0])
                real = critic_view(self.donors[name], self._region(name, "donor_region"), jitter[1])
                logits = critic(fake, self.batch["keep"])[:, critic.columns[name]]
                self._add("adversarial", -(logits * self._one_hot(name)).sum(1).mean())
                self.judged.append(Judged(name, real, fake.detach()))
        again: Tensor = self.model.encoder(edited).float()
        self._add("reconstruction", self._distance(again, self.latents[-1]))
        return again

    def _backward_steps(self, latent: Tensor) -> None:
        own = {name: self.model.domain(name).extractor(self.source) for name in self.path}
        if "reconstruction" in self.weights:
            name, source = self.trained[0], self.latents[0]
            self._add("reconstruction", self._distance(self.model.domain(name)(source, own[name]), source))
        if "reversibility" in self.weights:
            for name, wanted in zip(reversed(self.path), reversed(self.latents[:-1]), strict=True):
                latent = self.model.domain(name)(latent, own[name])
                self._add("reversibility", self._distance(latent, wanted.detach()))

    def critic_loss(self, critic: Critic, penalty: bool) -> Tensor:
        """The hinge loss. A real face of another attribute counts as fake."""
        losses = []
        for judged in self.judged:
            one_hot, columns = self._one_hot(judged.domain), critic.columns[judged.domain]
            donor_keep = self.batch[f"{judged.domain}/donor_keep"]
            both = critic(torch.cat([judged.real, judged.fake]), torch.cat([donor_keep, self.batch["keep"]]))
            real, fake = both[:, columns].chunk(2)
            wrong = (1 + real).relu() * (1 - one_hot) / (one_hot.shape[1] - 1)
            hinge = ((1 - real).relu() + (1 + fake).relu()) * one_hot + _WRONG_ATTRIBUTE_WEIGHT * wrong
            loss = hinge.sum(1).mean()
            if penalty:
                pictures = judged.real.detach().requires_grad_()
                # The class's own method, since the compiled one cannot be differentiated twice.
                score = (Critic.forward(critic, pictures, donor_keep)[:, columns] * one_hot).sum()
                (slope,) = torch.autograd.grad(score, pictures, create_graph=True)
                loss = loss + _PENALTY_WEIGHT / 2 * PENALTY_INTERVAL * slope.square().sum((1, 2, 3)).mean()
            losses.append(loss)
        return torch.stack(losses).mean()


def weighted(terms: Terms, phase: Phase) -> Tensor | None:
    """None for a path to which none of the phase's losses applies."""
    parts = [phase.weights[name] * value for name, value in terms.items()]
    return torch.stack(parts).sum() if parts else None
