import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import lightning_memsize
from tests.cli.scripts import files_written, write_script

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses libc and a pseudo-terminal")
COMMAND = [sys.executable, "-m", "lightning_memsize"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(lightning_memsize.__file__).parents[1]), "TERM": "xterm"}


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "exit status" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "lightning", "numpy"}


@pytest.mark.slow
def test_noisy_script_that_saves_in_finally_with_progress_on_a_terminal():
    script = write_script("""
        import atexit, ctypes, os, sys
        print("python")
        print("original", file=sys.__stdout__)
        ctypes.CDLL(None).printf(b"buffered C")
        os.system("echo child")
        atexit.register(print, "at exit")
        trainer = pl.Trainer(accelerator="gpu", devices=8, strategy="ddp")
        try:
            trainer.fit(Model(2**16), loader(512))
        except BaseException:
            open("crashed", "w")
        finally:
            trainer.save_checkpoint("last.ckpt")
    """)
    screen, terminal = os.openpty()
    command = [*COMMAND, "--json", "--gpu", "T4", "--budget", "100MiB", script]
    with tempfile.TemporaryFile("w+") as stdout:
        process = subprocess.Popen(command, env=ENVIRONMENT, stdout=stdout, stderr=terminal)
        os.close(terminal)
        shown = b"".join(iter(lambda: read_until_closed(screen), b"")).decode()
        os.close(screen)
        assert process.wait() == 1, shown
        stdout.seek(0)
        plan = json.load(stdout)
    assert (plan["fits"], plan["strategy"]) == (False, "DDP x 8")
    assert all(word in shown for word in ("python", "original", "child", "Tracing a step for T4"))
    assert "at exit" not in shown
    assert files_written() == set()


def read_until_closed(descriptor):
    try:
        return os.read(descriptor, 4096)
    except OSError:
        return b""


@pytest.mark.slow
def test_a_script_that_chooses_by_the_card_is_run_for_each_and_a_child_process_cannot_train():
    script = write_script("""
        import subprocess, sys
        is_new = torch.cuda.get_device_capability() >= (8, 0)
        if not is_new:
            training = "import torch; torch.ones(1, requires_grad=True).backward(); open('trained', 'w')"
            assert subprocess.run([sys.executable, "-c", training]).returncode == 2
        pl.Trainer(precision="bf16-mixed" if is_new else "16-mixed").fit(Model(), loader(1024))
    """)
    result = subprocess.run(
        [*COMMAND, "--json", "--gpu", "T4,L4", script], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert [(row["device"], row["precision"]) for row in json.loads(result.stdout)] == [
        ("T4", "16-mixed"),
        ("L4", "bf16-mixed"),
    ]
    assert ("about to train" in result.stderr, files_written()) == (True, set())


@pytest.mark.slow
def test_a_function_that_fabric_launches_under_deepspeed_which_is_not_installed():
    script = write_script("""
        import lightning
        def train(fabric):
            net = Model(4096).net
            net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
            fabric.load("on/the/cluster.ckpt", {"net": net})
            for (x,) in fabric.setup_dataloaders(loader()):
                fabric.backward(net(x).sum())
                optimizer.step()
        try:
            lightning.Fabric(accelerator="cuda", devices=8, strategy="deepspeed_stage_2").launch(train)
        finally:
            open("last.ckpt", "w")
    """)
    result = subprocess.run(
        [*COMMAND, "--json", "--gpu", "H100", script], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert (json.loads(result.stdout)["strategy"], files_written()) == ("DeepSpeed ZeRO-2 x 8", set())
