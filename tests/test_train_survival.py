"""Kills, signals, divergence, time budgets and several processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch

from ccr_train.checkpoint import load_checkpoint
from ccr_train.step import Stepper
from training_support import changed_parts, fit, fit_arguments, logged, write_faces

KILLED = """
import os, signal
from ccr_train import cli, step
original, steps = step.Stepper.step, iter(range(100))
def dying(*arguments):
    if next(steps) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments)
step.Stepper.step = dying
cli.main()
"""

REPORTING = """
from ccr_train import checkpoint, cli, fit
run = fit.Trainer.run
def reporting(self):
    run(self)
    faces = self._draw(self.job.phases[0], 0)[1]["faces"]
    lines = map(checkpoint.fingerprint, (self.model.state_dict(), self.critic.state_dict(), {"": faces}))
    (self.folder.path / f"rank{self.machine.rank}").write_text(" ".join(lines))
fit.Trainer.run = reporting
cli.main()
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_faces(tmp_path_factory.mktemp("data") / "faces")


@pytest.fixture(scope="module")
def options(tiny_checkpoint_path):
    return ["--from", tiny_checkpoint_path, "--domain", "bangs", "--steps", 8, "--check-every", 4]


@pytest.fixture(scope="module")
def undisturbed(data, options, tmp_path_factory):
    fit(data, run := tmp_path_factory.mktemp("undisturbed"), *options)
    return run


def at_steps(monkeypatch, numbers, action):
    step, counter = Stepper.step, iter(range(1000))

    def disturbed(self, *arguments):
        if next(counter) in numbers:
            action(self)
        return step(self, *arguments)

    monkeypatch.setattr(Stepper, "step", disturbed)


def assert_same_result(run, other):
    for name in ("last.safetensors", "best.safetensors"):
        assert not changed_parts(run / name, other / name)
    assert logged(run, "validation") == logged(other, "validation")


def test_a_killed_run_resumes_exactly(data, options, undisturbed, tmp_path):
    arguments = map(str, fit_arguments(data, tmp_path, *options))
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, *arguments], env=os.environ | threads, capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "resuming after step 3" in fit(data, tmp_path, *options).out
    assert_same_result(tmp_path, undisturbed)


def test_a_signal_saves_at_once_and_resumes_exactly(data, options, undisturbed, tmp_path, monkeypatch):
    at_steps(monkeypatch, {4}, lambda _: signal.raise_signal(signal.SIGTERM))
    assert "stopped after step 5" in fit(data, tmp_path, *options, code=1).err
    assert "resuming after step 5" in fit(data, tmp_path, *options).out
    assert_same_result(tmp_path, undisturbed)


def test_another_run_cannot_overwrite_this_one(data, options, undisturbed, tmp_path):
    run = shutil.copytree(undisturbed, tmp_path / "run")
    assert "differs in its seed" in fit(data, run, *options, "--seed", 1, code=2).err
    (run / "state.pt").write_bytes(b"cut")
    assert "damaged" in fit(data, run, *options, code=1).err
    (run / "state.pt").unlink()
    assert "no run to resume" in fit(data, run, *options, code=2).err
    assert_same_result(run, undisturbed)


def blow_up(factor):
    @torch.no_grad()
    def action(stepper):
        stepper.model.domain("bangs").translator.affine.bias.fill_(factor)

    return action


@pytest.mark.parametrize(("value", "reason"), [(float("nan"), "not finite"), (30.0, "score rose")])
def test_a_diverged_run_rolls_back(data, options, tmp_path, monkeypatch, value, reason):
    at_steps(monkeypatch, {5}, blow_up(value))
    result = fit(data, tmp_path, *options, "--stage", 2)
    assert reason in result.out and "rolling back" in result.out
    for name in ("last.safetensors", "best.safetensors"):
        assert load_checkpoint(tmp_path / name).model.domain("bangs").translator.affine.bias.abs().max() < 1


def test_a_hopeless_run_stops_and_keeps_its_best(data, options, tiny_checkpoint_path, tmp_path, monkeypatch):
    at_steps(monkeypatch, range(100), blow_up(float("inf")))
    assert "diverged 6 times" in fit(data, tmp_path, *options, "--stage", 2, code=1).err
    assert not changed_parts(tiny_checkpoint_path, tmp_path / "best.safetensors")


def test_the_time_budget_ends_every_stage(data, tiny_checkpoint_path, tmp_path):
    fit(data, tmp_path, "--from", tiny_checkpoint_path, "--domain", "bangs", "--minutes", 0.005)
    assert [entry["phase"] for entry in logged(tmp_path, "training")] == ["domains", "paths"]


def test_two_processes_train_one_model_on_different_faces(data, options, tiny_checkpoint_path, tmp_path):
    (script := tmp_path / "reporting.py").write_text(REPORTING)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    arguments = map(str, [*torchrun, script, *fit_arguments(data, tmp_path, *options)])
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | loopback, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, second = ((tmp_path / f"rank{rank}").read_text().split() for rank in (0, 1))
    assert first[:2] == second[:2] and first[2] != second[2]
    assert done.stdout.count("finished") == 1
    assert changed_parts(tiny_checkpoint_path, tmp_path / "last.safetensors") == {"bangs"}
