"""The training loop, top to bottom: for each phase, step, report, validate, and save or roll back."""

import copy
import math
import signal
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ccr_runtime.errors import CCRError
from ccr_train.checkpoint import Checkpoint
from ccr_train.data.batches import Batch, Plan, draw_plan
from ccr_train.data.faces import Say
from ccr_train.devices import Machine, channels_last
from ccr_train.job import Job
from ccr_train.judge import pretrained_resnet
from ccr_train.losses import Context
from ccr_train.model import FaceEditor, to_tensor
from ccr_train.recipe import Phase
from ccr_train.run_folder import BEST, LAST, RunFolder, read_state
from ccr_train.schedule import rate_factor
from ccr_train.step import Stepper, compile_modules
from ccr_train.validation import Validator

_HEALTHY, _DIVERGED = 1.5, 3.0  # validation scores, as multiples of the phase's best
_MAX_ROLLBACKS = 5
_REPORT_SECONDS = 20


@dataclass
class Progress:
    phase: int = 0
    total_steps: int = 0
    # The rest start afresh with each phase.
    steps: int = 0
    seconds: float = 0.0
    rollbacks: int = 0
    best_score: float = math.inf
    best_step: int = 0


class Trainer:
    def __init__(
        self, job: Job, machine: Machine, out: Path, check_every: int, compiled: bool, say: Say
    ) -> None:
        self.job, self.machine, self.say = job, machine, say
        self._check_every, self._capture = check_every, compiled
        self.model = channels_last(job.model).to(machine.device).requires_grad_(False)
        self.averaged, self._start = copy.deepcopy(self.model), copy.deepcopy(self.model)
        self.critic = channels_last(job.critic).to(machine.device) if job.critic else None
        if compiled:
            compile_modules(self.model, self.critic)
        self.folder = RunFolder(out, writes=machine.rank == 0)
        self._resumed = read_state(out, job.identity)
        self.progress = Progress(**self._resumed["progress"]) if self._resumed else Progress()
        self._healthy: dict[str, Any] = {}
        self._asked_to_stop = False

    def dry_run(self) -> None:
        """One step of each phase, with nothing written."""
        self._resumed = None
        for phase in self.job.phases:
            stepper, _ = self._begin(phase)
            losses = stepper.step(*self._draw(phase, 0), rate=0.0)
            if losses is None:
                raise CCRError(f"stage {phase.stage} ({phase.name}) gives a loss that is not finite")
            self.say(f"stage {phase.stage} ({phase.name}) runs: {_listed(losses)}")

    def run(self) -> None:
        if self._resumed:
            self.say(f"resuming after step {self.progress.total_steps}")
        with closing(self.folder), self._stopping_on_signals():
            self.folder.open(self.progress.total_steps)
            for index in range(self.progress.phase, len(self.job.phases)):
                if index > self.progress.phase:
                    self.progress = Progress(index, self.progress.total_steps)
                self._train(self.job.phases[index])
        self.say(
            f"finished: {self.folder.path / BEST} is from step {self.progress.best_step}; {LAST} is the last"
        )

    def _begin(self, phase: Phase) -> tuple[Stepper, Validator]:
        job, resumed = self.job, self._resumed
        self._start.load_state_dict(resumed["start"] if resumed else self.averaged.state_dict())
        self.model.load_state_dict(self._start.state_dict())
        earlier = job.phases[: job.phases.index(phase)]
        learned = {*job.learned, *(name for before in earlier for name in before.domains)}
        identity = None
        if "identity" in phase.weights:
            identity = (
                pretrained_resnet(job.recipe.backbone).to(self.machine.device).eval().requires_grad_(False)
            )
        context = Context(
            phase, self._start, learned, job.training.pairs, self._deviation(self._start), identity
        )
        stepper = Stepper(self.model, self.averaged, self.critic, context, self.machine, self._capture)
        return stepper, Validator(job.training, job.held_out, context, self.machine, job.recipe.batch)

    def _deviation(self, model: FaceEditor) -> float:
        sampler = self.job.held_out
        faces = torch.from_numpy(sampler.faces.pixels[sampler.rows[:8]]).to(self.machine.device)
        return float(model.encoder(to_tensor(faces)).std()) + 1e-6

    def _train(self, phase: Phase) -> None:
        progress = self.progress
        stepper, validator = self._begin(phase)
        if self._resumed:
            self._restore(stepper, self._resumed["current"])
            self._healthy, self._resumed = self._resumed["healthy"], None
            self._save_checkpoints()  # a kill may have come between the state and these
        else:
            self._check(phase, stepper, validator)
        recent: list[dict[str, float]] = []
        reported = ticked = time.monotonic()
        with closing(self._batches(phase, progress.steps)) as batches:
            while (used := phase.budget.used(progress.steps, progress.seconds)) < 1:
                rate = phase.rate * rate_factor(progress.steps, used) / 2**progress.rollbacks
                losses = stepper.step(*next(batches), rate)
                progress.steps += 1
                progress.total_steps += 1
                now = time.monotonic()
                # Averaged, so that all processes follow one clock and stop at the same step.
                shared = torch.tensor([now - ticked, self._asked_to_stop], device=self.machine.device)
                seconds, stop = self.machine.average(shared).tolist()
                progress.seconds, ticked = progress.seconds + seconds, now
                if losses is None:
                    self._roll_back(stepper, "a loss or a gradient is not finite")
                else:
                    recent.append(losses)
                used = phase.budget.used(progress.steps, progress.seconds)
                due = used >= 1 or progress.steps % self._check_every == 0
                if recent and (due or now - reported > _REPORT_SECONDS):
                    self._report(phase, used, recent, now - reported)
                    recent, reported = [], now
                if due:
                    self._check(phase, stepper, validator)
                if stop:
                    self._save_state(self._snapshot(stepper))
                    self._save_checkpoints()
                    raise CCRError(f"stopped after step {progress.total_steps}; repeat the command to resume")

    def _draw(self, phase: Phase, step: int) -> tuple[Plan, Batch]:
        recipe = self.job.recipe
        plan = draw_plan(phase, list(self.model.config.domains), recipe.seed, step)
        seed = [recipe.seed, self.job.phases.index(phase), step, self.machine.rank]
        batch = self.job.training.draw(phase, plan, recipe.batch, seed)
        return plan, {name: t.pin_memory() for name, t in batch.items()} if self.machine.is_gpu else batch

    def _batches(self, phase: Phase, first: int) -> Generator[tuple[Plan, Batch], None, None]:
        threads = 4 if self.machine.is_gpu else 1
        ahead: deque[Future[tuple[Plan, Batch]]] = deque()
        with ThreadPoolExecutor(threads, initializer=self.machine.enter_thread) as pool:
            for step in count(first):
                ahead.append(pool.submit(self._draw, phase, step))
                if len(ahead) > threads:
                    yield ahead.popleft().result()

    def _report(self, phase: Phase, used: float, recent: list[dict[str, float]], seconds: float) -> None:
        names = dict.fromkeys(name for losses in recent for name in losses)
        values = {name: [losses[name] for losses in recent if name in losses] for name in names}
        means = {name: sum(each) / len(each) for name, each in values.items()}
        speed = len(recent) * self.job.recipe.batch * self.machine.processes / seconds
        step = self.progress.total_steps
        self.folder.log("training", step, phase.name, means | {"faces_per_second": speed})
        title = f"stage {phase.stage} ({phase.name}) {min(used, 1):4.0%}"
        self.say(f"{title}  step {step}  {speed:.1f} faces/s  {_listed(means)}")

    def _check(self, phase: Phase, stepper: Stepper, validator: Validator) -> None:
        progress = self.progress
        figures, samples = validator.check(self.averaged)
        score = float(self.machine.average(torch.tensor(figures["score"], device=self.machine.device)))
        self.folder.save_samples(progress.total_steps, samples)
        self.say(f"validation at step {progress.total_steps}: {_listed(figures)}")
        if not progress.steps and not math.isfinite(score):
            raise CCRError("the starting weights give a loss that is not finite")
        if math.isfinite(score):
            self.folder.log("validation", progress.total_steps, phase.name, figures)
        if not score <= _DIVERGED * progress.best_score:
            self._roll_back(
                stepper, f"the validation score rose from {progress.best_score:.3g} to {score:.3g}"
            )
        current = self._snapshot(stepper)
        if score <= _HEALTHY * progress.best_score:
            self._healthy = current
        if score < progress.best_score:
            progress.best_score, progress.best_step = score, progress.total_steps
        self._save_state(current)
        self._save_checkpoints()

    def _roll_back(self, stepper: Stepper, reason: str) -> None:
        """Return to the last healthy weights. The step count runs on, so that other batches follow."""
        self.progress.rollbacks += 1
        if self.progress.rollbacks > _MAX_ROLLBACKS:
            raise CCRError(
                f"the run diverged {self.progress.rollbacks} times ({reason}); "
                f"start again with a lower --rate and --from {self.folder.path / BEST}"
            )
        self.say(f"step {self.progress.total_steps}: {reason}; rolling back and halving the learning rate")
        self._restore(stepper, self._healthy)

    def _snapshot(self, stepper: Stepper) -> dict[str, Any]:
        critic = self.critic.state_dict() if self.critic else None
        models = {"model": self.model.state_dict(), "averaged": self.averaged.state_dict(), "critic": critic}
        return copy.deepcopy(models | {"stepper": stepper.state()})

    def _restore(self, stepper: Stepper, snapshot: dict[str, Any]) -> None:
        self.model.load_state_dict(snapshot["model"])
        self.averaged.load_state_dict(snapshot["averaged"])
        if self.critic:
            self.critic.load_state_dict(snapshot["critic"])
        stepper.restore(copy.deepcopy(snapshot["stepper"]))  # Adam would otherwise update the snapshot

    def _save_state(self, current: dict[str, Any]) -> None:
        weights = {"current": current, "healthy": self._healthy, "start": self._start.state_dict()}
        self.folder.save_state(weights | {"identity": self.job.identity, "progress": asdict(self.progress)})

    def _save_checkpoints(self) -> None:
        is_best = self.progress.best_step == self.progress.total_steps
        for name in (LAST, BEST) if is_best else (LAST,):
            self.folder.save_checkpoint(name, Checkpoint(self.averaged, self.job.provenance))

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """Ctrl-C, or a scheduler's SIGTERM, saves after the current step. A second one does not wait."""

        def ask_to_stop(number: int, _: object) -> None:
            self._asked_to_stop = True
            signal.signal(number, previous[number])

        previous: dict[int, Any] = {n: signal.signal(n, ask_to_stop) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _listed(figures: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3g}" for name, value in figures.items())
