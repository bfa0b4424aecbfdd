"""Running things in other processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from modeling_locality.training.trainer import LocalityTrainer

ROOT = Path(__file__).parents[2]
WITHOUT_PACKAGE = "import sys\nfor name in ('modeling_locality', 'timm', 'datasets'):\n    sys.modules[name] = None\n"


def run(*command, status=0, env=None, **options):
    done = subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=900,
        env=os.environ | (env or {}),
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_without_package(code, **options):
    return run(sys.executable, "-c", WITHOUT_PACKAGE + code, **options)


def train_command(*arguments):
    return [str(part) for part in (sys.executable, ROOT / "train.py", *arguments)]


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def launch_two(*arguments, config="multi-gpu", port=None, **options):
    """Two real processes over gloo on loopback."""
    port = port or free_port()
    launcher = ("-m", "accelerate.commands.launch", "--config_file", ROOT / f"configs/accelerate/{config}.yaml")
    address = ("--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port)
    return run(
        sys.executable,
        *launcher,
        *address,
        *arguments,
        env={"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)},
        **options,
    )


def at_step(monkeypatch, step, action):
    """Call `action(trainer)` once, during that step."""
    original, pending = LocalityTrainer.training_step, [action]

    def training_step(self, *args):
        if self.state.global_step + 1 == step and pending:
            pending.pop()(self)
        return original(self, *args)

    monkeypatch.setattr(LocalityTrainer, "training_step", training_step)


def send(number):
    return lambda _: os.kill(os.getpid(), number)
