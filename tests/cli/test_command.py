"""The command in this process. test_process.py has what only a real process shows."""

import json
import os
import pickle
import re
import runpy
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

from lightning_memsize.cli import main, plan
from lightning_memsize.isolation.state import flags
from lightning_memsize.plan.search import assessment
from lightning_memsize.records.figures import Limits
from tests.cli.scripts import files_written, write_script
from tests.truth import fit_peak

FIT = "pl.Trainer(accelerator='cpu').fit(Model(), loader())"
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def test_plan_matches_a_real_fit_in_the_same_process_afterwards(planned):
    estimate = planned("pl.Trainer(accelerator='cpu').fit(Model(2048), loader(256))")
    model_class = runpy.run_path("project/sibling_model.py")["Model"]
    real = fit_peak(lambda: model_class(2048), [torch.ones(256, 16)])
    assert estimate.peak_bytes == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_eight_gpus_that_are_not_here(planned, package):
    body = """
        class Sharded(Data):
            def setup(self, stage):
                self.batch_size = 256 // self.trainer.world_size
                assert self.trainer.num_devices == 8 and self.trainer.precision == "16-mixed"

            def train_dataloader(self):
                data = loader().dataset
                return DataLoader(data, self.batch_size, sampler=torch.utils.data.DistributedSampler(data))

        trainer = pl.Trainer(accelerator="gpu", devices=8, num_nodes=2, precision=16, accumulate_grad_batches=2)
        trainer.fit(Model(), Sharded(), ckpt_path="on/the/cluster.ckpt")
        raise SystemExit("trained")
    """
    estimate = planned(body, "--gpu", "h100", package=package)
    assert (estimate.batch_size, estimate.precision, estimate.accumulate_grad_batches) == (16, "16-mixed", 2)
    assert estimate.strategy == "DDP x 16"
    assert "H100" in estimate.device
    assert estimate.breakdown["communication"] > 0
    assert files_written() == set()
    assert not torch.distributed.is_initialized()


@no_gpu
@pytest.mark.parametrize(
    ("arguments", "strategy", "guessed"),
    [
        ("accelerator='cuda', devices=[1, 3]", "DDP x 2", False),
        ("accelerator='gpu', devices='0,1,2,', strategy='ddp_spawn'", "DDP x 3", False),
        ("accelerator='gpu', devices=-1", "single device", True),
        ("accelerator='gpu', devices=torch.cuda.device_count()", "single device", True),
        ("devices='4', strategy=pl.strategies.FSDPStrategy()", "FSDP", False),
        ("strategy=pl.strategies.SingleDeviceStrategy('cuda:1')", "single device", False),
        ("strategy=pl.strategies.DDPStrategy(parallel_devices=[torch.device('cuda')] * 5)", "DDP x 5", False),
        ("devices=4, strategy=pl.strategies.DeepSpeedStrategy(stage=3)", "DeepSpeed ZeRO-3 x 4", False),
    ],
)
def test_says_what_it_assumed(planned, arguments, strategy, guessed):
    estimate = planned(f"pl.Trainer({arguments}).fit(Model(), loader())")
    assert estimate.strategy.startswith(strategy)
    assert "L4 is assumed" in estimate.notes[0]
    assert any("--devices" in note for note in estimate.notes) == guessed


def test_overrides(planned):
    body = "pl.Trainer(plugins=pl.plugins.HalfPrecision('16-true')).fit(Model(), loader())"
    assert planned(body, "--gpu", "L4").precision == "16-true"
    options = "--gpu L4 --devices 2 --num-nodes 2 --strategy FSDP --precision bf16-mixed --batch-size 48 --budget 9GiB"
    estimate = planned(body, *options.split())
    assert (estimate.precision, estimate.batch_size, estimate.budget_bytes) == ("bf16-mixed", 48, 9 * 2**30)
    assert estimate.accumulate_grad_batches == 1
    assert estimate.strategy.startswith("FSDP")
    assert estimate.strategy.endswith("x 4")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_cli(planned, package):
    Path("run.yaml").write_text(
        "trainer:\n  accelerator: gpu\n  devices: 4\n  logger:\n    class_path: CSVLogger\n"
        "    init_args: {save_dir: logs}\ndata:\n  batch_size: 24\n"
    )
    body = f"from {package}.cli import LightningCLI\nLightningCLI(Model, Data, seed_everything_default=False)"
    arguments = ["fit", "--config", "run.yaml", "--model.width", "10"]
    estimate = planned(body, "--gpu", "T4", arguments=arguments, package=package)
    assert (estimate.batch_size, estimate.strategy, estimate.layers[0].parameters) == (24, "DDP x 4", 181)
    assert files_written() == {"run.yaml"}


def test_scripts_own_arguments_may_share_our_names(command):
    body = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--batch-size", type=int)
        if __name__ == "__main__":
            print("chatter")
            pl.Trainer(accelerator="cpu").fit(Model(), loader(parser.parse_args().batch_size))
    """
    status, out, err = command(body, arguments=["--batch-size", "5"])
    assert (status, out[:5], "batch size 5," in out) == (0, "Fits:", True)
    assert "chatter" in err
    assert "go before" not in err


def test_an_option_that_lightning_cli_declares_gets_no_hint(command):
    body = """
        from lightning.pytorch.cli import LightningCLI
        class CLI(LightningCLI):
            def add_arguments_to_parser(self, parser):
                parser.add_argument("--batch_size", type=int, default=8)
        CLI(Model, Data, seed_everything_default=False, run=False)
    """
    err = command(body, arguments=["--batch_size", "5"])[2]
    assert ("ended without calling" in err, "go before" in err) == (True, False)


@pytest.mark.parametrize(
    "body", ["", "import argparse\nargparse.ArgumentParser().parse_args([])", "pl.Trainer(accelerator='tpu')"]
)
def test_our_option_after_the_script_gets_a_hint(command, body):
    assert "passing --gpu to the script" in command(body, arguments=["--gpu=H100"])[2]


def test_module(capfd, monkeypatch):
    write_script(FIT)
    monkeypatch.chdir("project")
    assert main(["-m", "train"]) == 0


@pytest.mark.slow
def test_scripts_own_callback_gives_the_defaults_and_does_not_act(command, planned):
    body = """
        from lightning_memsize import MemSizeCallback
        callback = MemSizeCallback(action="raise", device="T4", budget="1MiB", example_batch=[torch.ones(40, 16)])
        pl.Trainer(accelerator="gpu", devices=1, callbacks=[callback]).fit(Model(), loader())
    """
    status, out, _ = command(body)
    assert (status, out.count("Does not fit"), "1.00 MiB on T4" in out, "batch size 40" in out) == (1, 1, True, True)
    assert "assumed" not in out
    estimate = planned(body, "--gpu", "L4", "--budget", "20GiB")
    assert (estimate.device, estimate.fits) == ("L4", True)


@pytest.mark.parametrize("caught", ["Exception", "BaseException"])
def test_script_that_catches_and_retries(command, caught):
    status, out, _ = command(f"for _ in range(2):\n  try:\n    {FIT}\n  except {caught}:\n    pass")
    assert (status, out.count("Fits")) == (0, 1)


def test_weights_from_configure_model_are_never_allocated(planned):
    body = """
        class Huge(Model):
            def configure_model(self):
                self.net = torch.nn.Sequential(torch.nn.Linear(16, 2**20), torch.nn.Linear(2**20, 2**20))

        pl.Trainer(accelerator="gpu", devices=1).fit(Huge(), loader())
    """
    assert planned(body, "--gpu", "H100,", "--budget", "1000TiB").breakdown["parameters"] > 4 * 2**40


def test_fsdp2_in_configure_model(planned):
    body = """
        from torch.distributed.fsdp import fully_shard

        class Sharded(Model):
            def configure_model(self):
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=8, tensor_parallel_size=1)
        pl.Trainer(accelerator="gpu", devices=8, strategy=strategy).fit(Sharded(2**16), loader())
    """
    estimate = planned(body, "--gpu", "H100")
    assert estimate.strategy == "FSDP2 x 8"
    # The last layer has one row, which cannot be split.
    assert estimate.breakdown["parameters"] == pytest.approx(4 * (17 * 2**16 / 8 + 2**16), abs=512)


@pytest.mark.parametrize("devices", [1, 2])
def test_compiled_module(planned, devices):
    estimate = planned(f"pl.Trainer(accelerator='cpu', devices={devices}).fit(torch.compile(Model()), loader())")
    assert any("compile" in note for note in estimate.notes)


def test_tuner_is_not_run(planned):
    body = "pl.tuner.Tuner(pl.Trainer(accelerator='cpu')).scale_batch_size(Model(), datamodule=Data())"
    assert "finder was not run" in planned(body).notes[0]
    assert files_written() == set()


def test_setup_sees_the_ranks_and_a_logger_that_writes_nothing(planned):
    body = """
        class Curious(Model):
            def setup(self, stage):
                assert self.trainer.estimated_stepping_batches == 1024 // 8 // 4
                self.logger.experiment.add_text("config", "text")
                open(f"{self.trainer.log_dir}/vocabulary.txt", "w").close()

        logger = pl.loggers.TensorBoardLogger("logs")
        pl.Trainer(accelerator="gpu", devices=4, logger=logger, max_epochs=1).fit(Curious(), loader())
    """
    planned(body, "--gpu", "L4")
    assert files_written() == set()


@pytest.mark.parametrize("context", ["trainer.init_module(empty_init=True)", "torch.device('meta')"])
def test_weights_on_the_meta_device(planned, context):
    body = f"""
        trainer = pl.Trainer(accelerator="gpu", devices=8, strategy="fsdp")
        with {context}:
            model = Model(2**36)
        trainer.fit(model, loader())
    """
    assert planned(body, "--gpu", "H100", "--budget", "1000TiB").layers[0].parameter_bytes > 4 * 2**40


def test_stream_is_read(planned):
    body = "pl.Trainer(accelerator='cpu').fit(Model(), ([torch.ones(6, 16)] for _ in range(9)))"
    assert planned(body).batch_size == 6


@pytest.mark.forks
def test_a_fit_in_another_function_is_found_and_one_that_never_runs_is_not(planned):
    start = "trainer = pl.Trainer(accelerator='cpu')\ndef train(): trainer.fit(Model(), loader())\n"
    assert planned(start + "trainer.validate(Model(), loader(3))\ntrain()").stage == "fit"
    printing = "print(f\"{trainer.test(Model(), loader(3))[0]['loss']:.2f}\")\n"
    estimate = planned(start + printing + "if False: trainer.fit(Model(), loader())")
    assert estimate.stage == "test" and not any("--stage" in note for note in estimate.notes)


def test_what_follows_an_evaluation_leaves_no_file_and_a_failure_there_is_said(planned, tmp_path):
    body = "pl.Trainer(accelerator='cpu').test(Model(), loader(3))\nopen('results.txt', 'w').write('0')\n1 / 0"
    estimate = planned(body, "--keep-writes")
    assert estimate.stage == "test" and "--stage fit" in " ".join(estimate.notes)
    assert not (tmp_path / "results.txt").exists()


@pytest.mark.forks
def test_baseline_validation_is_skipped_on_the_way_to_fit(planned):
    body = (
        "trainer = pl.Trainer(accelerator='cpu')\ntrainer.validate(Model(), loader(3))\ntrainer.fit(Model(), loader())"
    )
    assert planned(body).stage == "fit"
    assert planned(body, "--stage", "validate").batch_size == 3
    assert planned(body + "\ntrainer.test(Model(), loader(5))", "--stage", "test").batch_size == 5


def test_script_that_only_predicts(planned):
    assert list(planned("pl.Trainer(accelerator='cpu').predict(Model(), loader())").phases) == ["predict"]


@pytest.mark.slow
def test_several_gpus(command, planned):
    body = "pl.Trainer().fit(Model(2**16), loader(512))"
    status, out, _ = command(body, "--gpu", "T4", "--gpu", "A100-80GB", "--budget", "5%", "--json")
    small, large = json.loads(out)
    assert (status, small["fits"], large["fits"], large["largest_batch_size"]) == (1, False, True, 1024)
    size = small["largest_batch_size"]
    verdicts = [planned(body, "--gpu", "T4", "--budget", "5%", "--batch-size", str(n)).fits for n in (size, size + 1)]
    assert verdicts == [True, False]


def test_one_card_spelt_twice_is_planned_once(command):
    _, out, _ = command(FIT, "--gpu", "l4,L4,T4", "--gpu", "NVIDIA L4,T4", "--json")
    assert [row["device"] for row in json.loads(out)] == ["L4", "T4"]


@pytest.mark.slow
def test_comparison_with_details_and_pictures(command):
    status, out, _ = command(FIT, "--gpu", "T4, RTX 4090", "--layers", "2", "--formulas", "--plot", "out/step.png")
    assert status == 0
    assert all(part in out for part in ("Largest batch", "net.0", "Rule of thumb"))
    assert files_written() == {"out", "out/step-T4.png", "out/step-RTX-4090.png"}


@pytest.mark.slow
def test_a_snapshot_of_the_predicted_step_names_the_scripts_lines(command):
    status, _, _ = command(FIT, "--gpu", "L4", "--snapshot", "out/step.pickle")
    [history] = pickle.loads(Path("out/step.pickle").read_bytes())["device_traces"]
    assert status == 0 and any(frame["filename"].endswith(".py") for event in history for frame in event["frames"])


@pytest.mark.slow
def test_advice_is_free_unless_needed_or_asked_for(planned):
    body = "pl.Trainer().fit(Model(4096), loader(1024))"
    assert not planned(body, "--gpu", "L4").advice
    assert planned(body, "--gpu", "L4", "--advice").advice


@pytest.mark.forks
@pytest.mark.slow
def test_the_verdict_is_printed_before_the_advice_is_worked_out(command, planned, monkeypatch):
    body = "pl.Trainer().fit(Model(2**16), loader(1024))"
    options = ("--gpu", "L4", "--budget", "1GiB")
    assert command(body, *options)[1] == planned(body, *options).report() + "\n"

    monkeypatch.setattr(assessment, "fixes_for", lambda *args, **kwargs: os._exit(3))
    assert command(body, *options)[1].startswith("Does not fit: needs")


@pytest.mark.forks
def test_every_verdict_is_printed_before_any_limit_and_a_limit_that_was_cut_short_is_unknown(command, monkeypatch):
    def out_of_time(*args):
        flags.deadline = 0
        return [Limits(largest_batch_size=9)] * 2

    body = "pl.Trainer().fit(Model(), loader())"
    monkeypatch.setattr(plan, "limits_of", out_of_time)
    status, out, _ = command(body, "--gpu", "L4,T4", "--time-limit", "600s")
    assert (status, re.findall(r"^Fits: .* on (\w+)", out.partition("\n\n")[0], re.MULTILINE)) == (0, ["L4", "T4"])
    assert " 9 " not in out and "Planning reached its time_limit" in out


def test_a_time_limit_that_is_reached_at_once_gives_no_verdict(command):
    status, out, _ = command("pl.Trainer().fit(Model(), loader())", "--gpu", "L4", "--time-limit", "1e-99")
    assert (status, out.startswith("Cannot tell"), "time_limit" in out) == (2, True, True)


@pytest.mark.slow
def test_real_report_with_advice_fits_one_screen(command):
    body = "pl.Trainer(accelerator='gpu', devices=2).fit(Model(2**20), loader(1024), loader())"
    status, out, _ = command(body, "--gpu", "RTX 4060")
    assert (status, "accumulate_grad_batches=" in out) == (1, True)
    assert len(out.splitlines()) < 24
    assert max(map(len, out.splitlines())) <= 80


def test_a_script_without_lightning_cli_does_not_need_it_to_be_importable(command):
    status, out, _ = command(f"import sys\nsys.modules['lightning.pytorch.cli'] = None\n{FIT}")
    assert (status, out[:4]) == (0, "Fits")


def test_step_that_cannot_be_traced_is_unknown(command):
    status, out, _ = command(f"Model.training_step = lambda *_: 1 / 0\n{FIT}")
    assert (status, out[:11], "ZeroDivisionError" in out) == (2, "Cannot tell", True)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("pass", [], "ended without calling Trainer.fit()"),
        ("raise SystemExit(0)", [], "ended without calling Trainer.fit()"),
        ("raise SystemExit(1)", [], "exited with status 1"),
        ("raise SystemExit('no data')", [], "exited (no data)"),
        ("{}['key']", [], "raised KeyError ('key')"),
        ("def (", [], "raised SyntaxError"),
        (f"Model.setup = lambda *_, **__: 1 / 0\n{FIT}", [], "raised ZeroDivisionError"),
        (f"pl.Trainer().validate(Model(), loader())[0]['loss']\n{FIT}", [], "--stage validate"),
        (f"Model.setup = lambda *_, **__: 1 / 0\ntry: {FIT}\nexcept Exception: pass", [], "caught an error"),
        ("pl.Trainer(accelerator='tpu')", [], "tpu, which is not modelled"),
        ("1 / 0", ["--gpu", "H1000"], "H100"),
        ("1 / 0", ["--strategy", "fdsp"], "fsdp"),
        ("1 / 0", ["--precision", "fp61"], "bf16-mixed"),
    ],
)
def test_errors(command, body, options, message):
    connector = pl.trainer.connectors.accelerator_connector._AcceleratorConnector
    before = (list(sys.argv), list(sys.path), pl.Trainer.fit, connector.__init__)
    status, out, err = command(body, *options)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert "runpy" not in err
    assert (sys.argv, sys.path, pl.Trainer.fit, connector.__init__) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nope.py", "nope.py does not exist"),
        (".", "directory"),
        ("python", "Leave out python"),
        ("a.ipynb", "notebook"),
    ],
)
def test_no_script(capfd, name, message):
    assert main([name]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name the training script"),
        (["--budget", "24", "a.py"], '"24GiB"'),
        (["--devices", "0", "a.py"], "1 or more"),
        (["--time-limit", "5m", "a.py"], "a number of seconds"),
        (["--layers", "a.py"], "whole number"),
    ],
)
def test_wrong_usage(capfd, argv, message):
    with pytest.raises(SystemExit) as exit_:
        main(argv)
    assert exit_.value.code == 2
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_the_table_for_one_gpu_has_the_largest_image(command, planned):
    body = """
        class Images(Model):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Conv2d(3, 256, 1)

        import sys
        size = [int(side) for side in sys.argv[1:]] or [64, 96]
        pl.Trainer().fit(Images(), DataLoader(TensorDataset(torch.ones(1, 3, 1, 1).expand(4, 3, *size)), 4))
    """
    (row,) = json.loads(command(body, "--gpu", "T4", "--table", "--json")[1])
    height, width = row["largest_image"]
    assert (width, row["longest_sequence"], row["fewest_devices"]) == (height * 1.5, None, 1)
    sizes = [str(height), str(width)], [str(height + 32), str(width + 48)]
    assert [planned(body, "--gpu", "T4", arguments=size).fits for size in sizes] == [True, False]
