"""Kills, signals and full disks, on real processes. Each process sets off its own fault, so that none is timed."""

import os
import resource
import shlex
import signal
import sys
from pathlib import Path

import gymnasium
import psutil
import pytest
import torch
from outcomes import StopAt, assert_same_run, checkpoint_steps, no_stray_warnings, snapshot
from processes import in_process
from quick import At, train

import canter
from canter.accel.cpu.compiler import find_compiler
from canter.cli import main

pytestmark = no_stray_warnings

SIGNALS = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken")).path


def signal_at(step, number):
    return [At(step, lambda _: os.killpg(0, number))]


@pytest.mark.parametrize(("step", "saved"), [(20, []), (200, [140, 70])])
def test_a_killed_run_ends_with_the_same_bits(unbroken, step, saved):
    callbacks = signal_at(step, signal.SIGKILL)
    assert in_process(lambda: train(callbacks=callbacks)).status == -signal.SIGKILL
    assert checkpoint_steps("run") == saved
    assert_same_run(train().path, unbroken)


@pytest.mark.parametrize("file", ["rows-", "step-000000000140", "step-000000000240", "curve.png", "policy.safe"])
def test_a_kill_inside_a_save_loses_nothing(unbroken, file):
    def killed_before_renaming():
        def watch(event, arguments):
            if event == "os.rename" and Path(arguments[1]).name.startswith(file):
                os.kill(os.getpid(), signal.SIGKILL)

        train(callbacks=[At(100, lambda _: sys.addaudithook(watch))])

    assert in_process(killed_before_renaming).status == -signal.SIGKILL
    assert list(Path("run").rglob(".canter-partial-*"))
    assert_same_run(train().path, unbroken)
    assert not list(Path("run").rglob(".canter-partial-*"))


@SIGNALS
def test_a_signal_saves_and_prints_the_command_that_resumes(unbroken, number):
    def interrupted():
        Path("stopper.py").write_text(
            "import os, gymnasium\n"
            "class Stopper(gymnasium.Wrapper):\n"
            "    steps = 0\n"
            "    def step(self, action):\n"
            "        self.steps += 1\n"
            "        if self.steps == 50 and 'STOP' in os.environ:\n"
            "            os.killpg(0, int(os.environ.pop('STOP')))\n"
            "        return self.env.step(action)\n"
        )
        os.environ["STOP"] = str(int(number))
        train("my run", wrappers=["stopper.py:Stopper"])

    ended = in_process(interrupted)
    assert ended.status == 128 + number
    said, _, command = ended.output.strip().partition(" To continue: canter ")
    assert said == "Saved at step 100."
    assert main(shlex.split(command)) == 0
    assert_same_run("my run", unbroken)


def test_ctrl_c_stops_the_workers_after_saving_and_the_run_goes_on_without_them(unbroken):
    def interrupted():
        def interrupt(_):
            Path("workers").write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
            os.killpg(0, signal.SIGINT)

        train(env_workers=2, callbacks=[At(100, interrupt)])

    assert in_process(interrupted).status == 128 + signal.SIGINT
    workers = [int(pid) for pid in Path("workers").read_text().split()]
    assert len(workers) >= 2
    assert sum(map(psutil.pid_exists, workers)) == 0
    assert checkpoint_steps("run")[0] == 100
    assert_same_run(train().path, unbroken)


@pytest.mark.parametrize("period", [100, 1_000], ids=["periodic", "final"])
def test_an_evaluation_gives_way_to_a_signal_and_is_made_up_for(period):
    def run(out):
        class Interrupting(gymnasium.Wrapper):
            def step(self, action):
                if os.environ.pop("STOP", None):
                    os.killpg(0, signal.SIGTERM)
                return self.env.step(action)

        return train(out, eval_env=lambda: Interrupting(gymnasium.make("CartPole-v1")), eval_every_steps=period)

    def interrupted():
        os.environ["STOP"] = "1"
        run("run")

    assert in_process(interrupted).status == 128 + signal.SIGTERM
    assert checkpoint_steps("run")[0] == min(period, 240)
    assert "eval_return" not in Path("run/metrics.csv").read_text()
    assert_same_run(run("run").path, run("unbroken").path)


def test_ctrl_c_while_compiling_leaves_the_run_compiled_and_exact():
    # Not when the run asks for the compiler's version, which is before it starts.
    interrupt = 'case "$*" in *kernels*) mkdir once 2>/dev/null && kill -INT -$PPID; esac'
    Path("compiler.sh").write_text(f'{interrupt}\nexec {shlex.join(find_compiler().command)} "$@"\n')

    def interrupted():
        os.environ["CC"] = "sh compiler.sh"
        train(compile="on")

    ended = in_process(interrupted)
    assert ended.status == 128 + signal.SIGINT
    assert ended.output.startswith("Saved at step 2.")
    train(compile="on", callbacks=[StopAt(110)])
    assert_same_run(train(compile="on").path, train("unbroken", compile="on").path)


def test_a_second_ctrl_c_leaves_at_once(unbroken):
    def interrupted():
        def twice(_):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

        train(callbacks=[At(100, twice)])

    assert in_process(interrupted) == (128 + signal.SIGINT, "")
    assert checkpoint_steps("run") == [70]
    assert_same_run(train().path, unbroken)


def test_a_full_disk_is_explained_and_the_last_checkpoint_stays(unbroken):
    def filled():
        limit = At(100, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (4_000, 4_000)))
        try:
            train(callbacks=[limit])
        except canter.CanterError as error:
            sys.exit(str(error))

    ended = in_process(filled)
    assert ended.status == 1
    assert ended.output.startswith("Cannot write run/checkpoints")
    assert checkpoint_steps("run") == [70]
    assert_same_run(train().path, unbroken)


def test_a_second_process_on_the_folder_is_refused(unbroken):
    rivals = []
    train(callbacks=[At(100, lambda _: rivals.append(in_process(lambda: train(restart=True))))])
    assert rivals[0].status == 1
    assert "run is in use by another run" in rivals[0].output
    assert_same_run("run", unbroken)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_the_checkpoint_before_a_damaged_one_is_used(unbroken, damage):
    train(callbacks=[StopAt(100)])
    newest = max(Path("run/checkpoints").glob("step-*"))
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(canter.CanterWarning, match="step 100 is damaged, so that of step 70 is used"):
        assert_same_run(train().path, unbroken)


def test_an_environment_that_raises_keeps_its_exception_and_the_last_checkpoint(unbroken):
    class Fragile(gymnasium.Wrapper):
        broken = False

        def step(self, action):
            if self.broken:
                raise OSError("The sensor is offline")
            return self.env.step(action)

    with pytest.raises(OSError, match="The sensor is offline"):
        train(wrappers=[Fragile], callbacks=[At(100, lambda _: setattr(Fragile, "broken", True))])
    assert checkpoint_steps("run") == [70]
    Fragile.broken = False
    assert_same_run(train(wrappers=[Fragile]).path, unbroken)


@pytest.mark.parametrize(
    ("step", "message"), [(100, "critic_loss became nan.* at step 128"), (130, "no longer finite at step 140")]
)
def test_numbers_that_turn_non_finite_never_replace_the_last_checkpoint(unbroken, step, message):
    def poison(training):
        next(training.agent.critic.parameters()).data.fill_(torch.nan)

    with pytest.raises(canter.CanterError, match=message):
        train(callbacks=[At(step, poison)])
    assert checkpoint_steps("run") == [70]
    assert_same_run(train().path, unbroken)


def test_a_run_of_a_newer_format_is_refused_untouched():
    train(callbacks=[StopAt(100)])
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace("format = 2", "format = 99"))
    before = snapshot("run")
    with pytest.raises(canter.CanterError, match=r"has format 99.*Upgrade"):
        train()
    assert snapshot("run") == before
