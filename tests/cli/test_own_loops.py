"""Scripts that train without Lightning's Trainer."""

import json
import os
import sys
from pathlib import Path

import pytest

from lightning_memsize.units import MIB
from tests.benchmarks import own_loops
from tests.cli.scripts import files_written
from tests.truth import allocator_peak

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="a loop of the script's own is planned in forks")

SET_UP = """
device = "cuda" if torch.cuda.is_available() else "cpu"
net = Model(4096).net.to(device)
optimizer = torch.optim.AdamW(net.parameters())
data = loader(256)

def train(epochs=2):
    for _ in range(epochs):
        for (x,) in data:
            loss = net(x.to(device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""
LOOP = SET_UP + "train()\n"
FIT = "pl.Trainer(accelerator='cpu').fit(Model(), loader())"
IN_CI = [name for name in own_loops.ROWS if name not in ("Fabric", "Fabric, bf16-true")]


@pytest.mark.parametrize("name", IN_CI)
def test_the_peak_is_that_on_the_emulated_gpu(name, emulator):
    error, plan = own_loops.error_of(own_loops.ROWS[name], emulator)
    assert (plan["fits"], abs(error) < 0.02) == (True, True), (error, plan["notes"])


def test_a_loop_on_the_cpu_is_planned_for_the_cpu(planned):
    estimate = planned(LOOP)
    script = {}
    with allocator_peak() as peak:
        exec(Path("project/sibling_model.py").read_text() + LOOP.replace("torch.cuda.is_available()", "False"), script)
    dataset_bytes = script["data"].dataset.tensors[0].nbytes
    assert (estimate.device, estimate.batch_size) == ("cpu", 256)
    assert estimate.peak_bytes == pytest.approx(peak.bytes - dataset_bytes, rel=0.02)


def test_nothing_is_trained_or_overwritten(command):
    body = (
        SET_UP
        + """
import pickle, os, numpy
log = open("log.txt", "a")
train()
print("trained", file=log, flush=True)
torch.save(net.state_dict(), "final.pt")
pickle.dump(1, open("final.pt", "wb"))
os.remove("final.pt")
os.system("touch started")
"""
    )
    Path("final.pt").write_text("precious")
    assert command(body)[0] == 0
    assert "sibling_model" not in sys.modules
    assert (files_written(), Path("final.pt").read_text()) == ({"final.pt"}, "precious")


def test_a_backward_on_the_way_to_a_trainer_has_no_effect(planned):
    body = (
        SET_UP
        + f"""
before = net[0].weight.clone()
net(next(iter(data))[0]).sum().backward()
optimizer.step()
assert net[0].weight.equal(before)
{FIT}
"""
    )
    assert planned(body).batch_size == 8


@pytest.mark.parametrize(
    ("start", "place"),
    [
        ("import threading; thread = threading.Thread(target=train); thread.start(); thread.join()", "another thread"),
        ("import os\nif not os.fork(): train(); open('trained', 'w'); os._exit(0)\nos.wait()", "without calling"),
    ],
)
def test_training_out_of_reach_is_stopped(command, start, place):
    status, out, err = command(SET_UP + start)
    assert (status, out, place in err, files_written()) == (2, "", True, set())


def test_options_apply_to_the_loop(planned):
    changed = planned(LOOP, "--gpu", "L4", "--batch-size", "1024", "--precision", "bf16-mixed", "--devices", "4")
    assert (changed.batch_size, changed.precision, changed.strategy) == (1024, "bf16-mixed", "DDP x 4")
    cast = "torch.autocast('cuda', torch.bfloat16)(net)(x.to(device)).float()"
    by_hand = planned(LOOP.replace("256", "1024").replace("net(x.to(device))", cast), "--gpu", "L4", "--devices", "4")
    assert (by_hand.precision, by_hand.peak_bytes) == ("bf16-mixed", changed.peak_bytes)


def test_a_model_that_leaves_eval_mode_only_inside_the_loop_gets_the_new_batch_size(planned):
    body = SET_UP.replace("loss = net(", "loss = net.train()(") + "net.eval()\ntrain()"
    smaller = planned(body, "--gpu", "L4", "--batch-size", "16")
    assert smaller.peak_bytes == planned(LOOP.replace("256", "16"), "--gpu", "L4").peak_bytes
    assert "validation" not in smaller.phases


def test_a_model_that_is_left_on_the_cpu_is_planned_for_the_named_gpu(planned):
    left = planned(LOOP.replace("torch.cuda.is_available()", "False"), "--gpu", "L4")
    assert left.peak_bytes == pytest.approx(planned(LOOP, "--gpu", "L4").peak_bytes, rel=0.001)
    assert "keeps its model on the CPU" in " ".join(left.notes)


def test_a_look_at_the_data_before_the_model_is_moved_and_wrapped_is_not_the_loop(planned):
    body = (
        SET_UP.replace(".net.to(device)", ".net")
        + """
next(iter(loader(4)))
torch.distributed.init_process_group("nccl")
net = torch.nn.parallel.DistributedDataParallel(net.cuda(), gradient_as_bucket_view=True)
train()
"""
    )
    estimate = planned(body, "--gpu", "T4", "--devices", "2")
    assert (estimate.batch_size, estimate.strategy, estimate.notes) == (256, "DDP x 2", ())


def test_a_model_whose_class_is_named_wrapper_is_not_taken_for_one_of_ours(planned):
    body = """
class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(16, 2**16))
        self.head = torch.nn.Linear(2**16, 1)

net = Wrapper().cuda()
optimizer = torch.optim.SGD(net.parameters())
for (x,) in loader():
    net.head(x.cuda() @ net.weight).sum().backward()
    optimizer.step()
"""
    assert planned(body, "--gpu", "L4").layers[0].parameters == 17 * 2**16 + 1


def test_kept_outputs_are_a_leak_even_if_their_line_makes_a_gradient_of_the_same_size(planned):
    body = """
net = torch.nn.Linear(256, 1024).cuda()
optimizer = torch.optim.SGD(net.parameters())
data, kept = DataLoader(torch.ones(256 * 16, 256), 256), []
for _ in range(3):
    for x in data:
        output = net(x.cuda()); output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(output.detach())
"""
    assert planned(body, "--gpu", "L4").notes[0].startswith("Memory leak")


def test_spawn_runs_rank_0(planned):
    body = (
        SET_UP
        + """
def work(rank):
    torch.distributed.init_process_group("nccl", rank=rank, world_size=3)
    train()
torch.multiprocessing.spawn(work, nprocs=3)
"""
    )
    assert planned(body, "--gpu", "T4").strategy == "DDP x 3"


def test_hundreds_of_baseline_batches_and_no_optimizer(planned):
    body = """
net = Model(4096).net.cuda()
with torch.no_grad():
    print(sum(net(torch.ones(64, 16).cuda()).sum() for _ in range(500)).item())
while True:
    net(torch.ones(512, 16, device="cuda")).sum().backward()
    for weight in net.parameters():
        weight.data -= weight.grad
"""
    estimate = planned(body)
    assert (estimate.batch_size, estimate.breakdown["activations"] >= 8 * MIB) == (512, True)


def test_a_loader_with_larger_batches_that_is_never_reached_gives_no_verdict(command):
    body = (
        SET_UP
        + """
later = loader(1024)
batch = torch.ones(8, 16, device=device)
for _ in range(100):
    net(batch).sum().backward()
    optimizer.step()
"""
    )
    status, out, _ = command(body, "--gpu", "L4")
    assert (status, out.startswith("Cannot tell: a loader with larger batches")) == (2, True)


def test_one_with_smaller_batches_gets_a_note(planned):
    estimate = planned(SET_UP + "later = loader(4)\ntrain()", "--gpu", "L4")
    assert estimate.fits and "is taken to need less than training" in estimate.notes[0]


def test_a_step_that_fails_gives_the_static_terms_and_the_line(command):
    status, out, _ = command(LOOP.replace(".square()", ".view(7)"), "--gpu", "L4", "--json")
    plan = json.loads(out)
    assert (status, plan["fits"], plan["breakdown"]["optimizer_state"] > 0) == (2, None, True)
    assert "train.py:11" in plan["notes"][0]


@pytest.mark.slow
def test_advice_is_worded_for_the_loop(planned):
    estimate = planned(LOOP.replace("4096", "2**20").replace("256", "1024"), "--gpu", "RTX 4060")
    settings = {fix.title: fix.setting for fix in estimate.advice}
    assert settings["Smaller batch"] == "batch_size=256, with one optimizer step for 4 batches"
    assert "torch.autocast" in settings["Mixed precision"]


@pytest.mark.slow
def test_advice_has_the_peak_of_the_script_changed_by_hand(planned):
    large = LOOP.replace("4096", "2**17")
    advice = {fix.title: fix.peak_bytes for fix in planned(large, "--gpu", "L4", "--advice").advice}
    update = "optimizer.zero_grad()\n            loss.backward()\n            optimizer.step()"
    halved = large.replace("256", "128").replace("for (x,) in data", "for index, (x,) in enumerate(data)")
    accumulating = "loss.backward()\n            if index % 2: optimizer.step(); optimizer.zero_grad()"
    by_hand = planned(halved.replace(update, accumulating), "--gpu", "L4")
    assert (by_hand.accumulate_grad_batches, by_hand.peak_bytes) == (
        2,
        pytest.approx(advice["Smaller batch"], rel=0.02),
    )


@pytest.mark.slow
def test_advice_to_shard_has_the_peak_of_that_on_the_emulated_gpu(emulator):
    plain, sharded = (own_loops.command_of(own_loops.ROWS[name]) for name in ("torchrun, DDP", "torchrun, FSDP"))
    advice = {fix["title"]: fix for fix in own_loops.planned(plain, 4, "--advice")["advice"]}
    assert "ModuleWrapPolicy({LlamaDecoderLayer})" in advice["Sharding"]["setting"]
    peak_bytes = emulator.call(own_loops.real_peak, sharded, 4, card=own_loops.CARD, count=4)
    assert advice["Sharding"]["peak_bytes"] == pytest.approx(peak_bytes, rel=0.02)
