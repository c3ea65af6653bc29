"""Objects are sent to a real new process, together with the function that looks at them there."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import pickle
import random
import socket
import sqlite3
import subprocess
import sys
import threading
import types
import weakref
from pathlib import Path

import cloudpickle
import lightning.pytorch as pl
import numpy as np
import psutil
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_memsize import estimate
from lightning_memsize.isolation import macos, shipping, windows
from lightning_memsize.isolation.pickling import placeholder
from lightning_memsize.isolation.pickling.placeholder import Placeholder, PlaceholderError
from lightning_memsize.isolation.pickling.tensor_data import location_in_sender
from lightning_memsize.isolation.process_settings import apply_settings, read_settings
from lightning_memsize.isolation.shipping import copy_of, dumps, loads
from lightning_memsize.units import GIB, MIB

ROOT = Path(__file__).parents[2]
RECEIVER = """
import os, pickle, sys, traceback
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
import lightning_memsize.isolation.sealed  # As a sealed process has, with torch._dynamo.
from lightning_memsize.isolation.shipping import loads
while request := pickle.load(sys.stdin.buffer):
    try:
        reply = None, pickle.loads(request[0])(loads(request[1]))
    except Exception:
        reply = traceback.format_exc(), None
    pickle.dump(reply, replies)
    replies.flush()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def own_record_of_placeholders(monkeypatch):
    """Some tests call placeholders in this process, whose later forks would report them."""
    monkeypatch.setattr(placeholder, "_called_type_names", {})


@pytest.fixture(scope="module")
def there(tmp_path_factory):
    """Return a function that sends a value, or what `dumps` made of one, and calls a function on it in the receiver."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path_factory.mktemp("receiver")}
    with subprocess.Popen(
        [sys.executable, "-c", RECEIVER], env=os.environ | {"PYTHONPATH": str(ROOT)}, **options
    ) as child:

        def call(value, look):
            pickle.dump((cloudpickle.dumps(look), value if type(value) is bytes else dumps(value)), child.stdin)
            child.stdin.flush()
            error, result = pickle.load(child.stdout)
            assert error is None, error
            return result

        yield call
        pickle.dump(None, child.stdin)


def script(source):
    """Run code as a script or a notebook would, and return its globals."""
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return types.SimpleNamespace(**scope)


class Net(pl.LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1))

    def training_step(self, batch):
        loss = (self.layers(batch[0]) - batch[1]).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Data(pl.LightningDataModule):
    def __init__(self, workers):
        super().__init__()
        self.workers = workers
        self.rows = TensorDataset(torch.randn(24, 8), torch.randn(24, 1))

    def train_dataloader(self):
        return DataLoader(self.rows, 4, shuffle=True, num_workers=self.workers, persistent_workers=self.workers > 0)


class AtThirdBatch(pl.Callback):
    def __init__(self, act):
        self.act = act

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.global_step == 3:
            self.act(trainer, batch)


def fit(act, workers=0, **options):
    pl.seed_everything(0, verbose=False)
    module = Net()
    options = {"accelerator": "cpu", "logger": False, "enable_model_summary": False} | options
    trainer = pl.Trainer(max_epochs=2, callbacks=[AtThirdBatch(act)], log_every_n_steps=1, **options)
    trainer.fit(module, Data(workers))
    return module


def dump_to(path):
    return lambda trainer, batch: path.write_bytes(dumps((trainer, batch)))


def peak(module, batch):
    result = estimate(module, batch, device="L4")
    assert result.method == "traced"
    return result.peak_bytes


@pytest.mark.slow
def test_a_trainer_in_the_middle_of_fit_arrives_whole_and_its_run_goes_on_unchanged(there, tmp_path):
    plain = fit(lambda trainer, batch: None, workers=1, logger=TensorBoardLogger("plain"))
    plain_state = torch.get_rng_state()
    module = fit(dump_to(tmp_path / "sent"), workers=1, logger=TensorBoardLogger("logs"))
    assert torch.equal(torch.get_rng_state(), plain_state)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)
    sizes = {path: path.stat().st_size for path in tmp_path.rglob("events*")}

    def look(value):
        trainer, batch = value
        module = trainer.lightning_module
        assert module.trainer is trainer and trainer.datamodule.trainer is trainer
        assert trainer.fit_loop._data_source.instance is trainer.datamodule
        assert trainer.global_step == 3 and trainer.fit_loop.epoch_loop.batch_progress.current.ready == 3
        assert module.hparams.width == 32 and "loss" in trainer.callback_metrics
        assert len(list(trainer.train_dataloader)) == 6
        state = trainer.optimizers[0].state[module.layers[0].weight]
        assert state["step"] == 3 and not state["exp_avg"].any() and not module.layers[0].weight.grad.any()
        assert module.layers[1].running_mean.any()
        assert module.optimizers()._strategy.optimizers[0] is trainer.optimizers[0]
        steps = []
        trainer.optimizers[0].register_step_post_hook(lambda *args: steps.append(1))
        trainer.optimizers[0].step()
        assert steps == [1]
        for step in range(50):
            trainer.logger.log_metrics({"made_up": 1.0}, step)
        assert "torch.utils.tensorboard.writer.SummaryWriter" in shipping.used_placeholders()
        copied = copy_of(trainer)
        assert copied.lightning_module.trainer is copied is not trainer
        return peak(module, batch), peak(copied.lightning_module, batch)

    expected = peak(module, [torch.randn(4, 8), torch.randn(4, 1)])
    assert there((tmp_path / "sent").read_bytes(), look) == (expected, expected)
    assert {path: path.stat().st_size for path in tmp_path.rglob("events*")} == sizes


def test_step_hooks_run_when_torch_has_wrapped_the_step_of_a_base_class(there):
    class Inheriting(torch.optim.Adamax):
        pass

    weights = [nn.Parameter(torch.ones(2))]
    torch.optim.Adamax(weights)  # This wraps Adamax.step, here but not in the receiver.
    scheduler = torch.optim.lr_scheduler.StepLR(Inheriting(weights), 1)

    def look(scheduler):
        steps = []
        scheduler.optimizer.register_step_post_hook(lambda *args: steps.append(1))
        scheduler.optimizer.step()
        return steps

    assert there(scheduler, look) == [1]


def test_a_ddp_wrapper_arrives_around_its_module(there, tmp_path):
    torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore("store", -1), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(Net())
        data = dumps((wrapper, wrapper.module))
    finally:
        torch.distributed.destroy_process_group()

    def look(value):
        wrapper, module = value
        return wrapper.module is module, type(wrapper.process_group), type(wrapper.reducer)

    assert there(data, look) == (True, Placeholder, Placeholder)


def test_a_model_of_2_gib_arrives_in_kilobytes_and_takes_no_memory(there):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(32)))
    model.to_empty(device="cpu")
    data = dumps(model)
    assert len(data) < MIB

    def look(value):
        before = psutil.Process().memory_info().rss
        model = loads(value[0])
        grown_bytes = psutil.Process().memory_info().rss - before
        assert sum(weight.nbytes for weight in model.parameters() if weight.is_cpu) > 2 * GIB
        return grown_bytes, peak(model, (2, 4096))

    grown_bytes, peak_bytes = there([data], look)
    assert grown_bytes < 16 * MIB
    assert peak_bytes == peak(model, (2, 4096))


def test_weights_keep_their_ties_layouts_attributes_and_hooks(there):
    class Tagged(nn.Parameter):
        pass

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    model[1].weight = model[0].weight = Tagged(torch.ones(4, 4).t())
    model[0].weight.group = "decay"
    model[1].bias.requires_grad_(False)
    calls = []
    model[0].weight.register_hook(lambda grad: calls.append("grad"))
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: calls.append("accumulated"))
    model.register_forward_hook(lambda *args: calls.append("forward"))
    meta = torch.empty(8, device="meta")
    others = [model[0].weight.detach()[1:], model[0].bias * 2, meta, meta[2:], nn.LazyLinear(3), nn.LSTM(2, 2)]

    def look(value):
        (alias, product, meta, meta_view, lazy, lstm), model, calls = value
        weight = model[0].weight
        assert weight is model[1].weight and type(weight).__name__ == "Tagged" and weight.group == "decay"
        assert weight.stride() == (1, 4) and not weight.any() and not model[1].bias.requires_grad
        assert alias.untyped_storage() is weight.untyped_storage() and alias.storage_offset() == 1
        assert product.any() and product.grad_fn is None and not product.requires_grad
        assert meta.is_meta and meta_view.untyped_storage() is meta.untyped_storage()
        assert lazy(torch.ones(2, 5)).shape == (2, 3) and lstm(torch.ones(3, 2))[0].shape == (3, 2)
        assert location_in_sender(weight.untyped_storage()) is None
        model.register_forward_hook(lambda *args: calls.append("new"))
        model(torch.ones(1, 4)).sum().backward()
        nn.init.ones_(weight)
        return calls

    assert there((others, model, calls), look) == ["forward", "new", "grad", "accumulated"]


def test_which_data_keeps_its_values(there):
    signal = torch.ones(17 * MIB)
    array = np.arange(12.0).reshape(3, 4)
    value = {
        "signal": signal,
        "batch": signal[8:12],
        "pixels": np.ones(65 * MIB, np.uint8),
        "tokens": torch.ones(9 * MIB, dtype=torch.int64),
        "arrays": [array, array[::-1, 1], np.array(["a", "bc"]), np.array([{}, 1]), np.empty((0, 2)), np.array(2)],
        "small": [torch.tensor([1 + 2j]).conj(), torch.ones(2, dtype=torch.bfloat16), torch.empty(0, 3)],
        "function": functools.partial(torch.ops.aten.add.Scalar, other=1),
        "sparse": [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    }

    def look(value):
        assert value["signal"].sum() == 4 == value["batch"].sum() and not value["pixels"].any()
        assert value["tokens"].all() and np.shares_memory(*value["arrays"][:2])
        assert value["function"](torch.ones(())) == 2
        value["small"][1].resize_(9).resize_(2)
        return repr(value["arrays"]), repr(value["small"]), [part.to_dense().tolist() for part in value["sparse"]]

    data = dumps(value)
    assert len(data) < 73 * MIB
    assert there(data, look) == (repr(value["arrays"]), repr(value["small"]), [torch.eye(3).tolist()] * 2)
    assert signal.untyped_storage().resizable()


def test_past_the_limit_large_data_gives_way_and_the_rest_arrives(there):
    value = {
        "tokens": torch.ones(MIB, dtype=torch.int64),
        "labels": np.ones(MIB, np.int64),
        "texts": [str(number) * 100 for number in range(20000)],
        "records": [types.SimpleNamespace(text=str(number) * 100) for number in range(20000)],
        "blob": bytes(2 * MIB),
        "signal": torch.ones(MIB),
        "batch": torch.arange(3),
        "files": [(f"{number}.png", number) for number in range(1000)],
    }

    def look(value):
        assert not value["signal"].any() and value["batch"].tolist() == [0, 1, 2] and len(value["files"]) == 1000
        return {name: item.original_type_name for name, item in value.items() if type(item) is Placeholder}

    data = dumps(value, limit_bytes=MIB)
    assert len(data) < MIB
    lost = {"tokens": "torch.Tensor", "labels": "numpy.ndarray", "texts": "list", "records": "list", "blob": "bytes"}
    assert there(data, look) == lost


def test_files_memmaps_and_locks(there, tmp_path):
    np.save("rows.npy", np.arange(1 << 18).reshape(-1, 4))
    rows = np.load("rows.npy", mmap_mode="r+")
    Path("lines").write_bytes(b"one\ntwo\nthree\n")
    lock = threading.Lock()

    def look(value):
        rows, part, text, binary, log, lock, epoch = value
        rows[2] = -1
        log.write("made up")
        assert isinstance(rows, np.memmap) and lock.acquire(blocking=False) and epoch.value == 7
        return part[:2].tolist(), text.read(), binary.read()

    with open("lines") as text, open("lines", "rb") as binary, open("log", "w") as log, lock:
        text.readline()
        binary.read(8)
        data = dumps((rows, rows[2:, 1], text, binary, log, lock, multiprocessing.Value("i", 7)))
        assert len(data) < 10000
        assert there(data, look) == ([-1, 13], "two\nthree\n", b"three\n")
        assert text.readline() == "two\n" and binary.read(1) == b"t"
    assert rows[2, 0] == 8 and Path("log").read_text() == ""


def test_what_cannot_be_sent_or_loaded_becomes_a_placeholder(there, monkeypatch):
    missing = types.ModuleType("only_here")
    exec("class Thing: pass\ndef function(): pass", vars(missing))
    monkeypatch.setitem(sys.modules, "only_here", missing)

    class Fragile:
        def __getstate__(self):
            return {"size": 1}

        def __setstate__(self, state):
            raise OSError

    class Refusing:
        def __reduce__(self):
            raise ValueError

    numbers = (number for number in range(3))
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(end) for end in (*multiprocessing.Pipe(), *socket.socketpair())]
        database = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
        lost = [numbers, database, *ends, threading.Thread(), missing, missing.Thing(), missing.function]
        lost += [Fragile(), Refusing(), iter(DataLoader(range(3))), ctypes.pointer(ctypes.c_int())]
        kinds = there([*lost, "kept"], lambda value: [type(item) for item in value])
    assert kinds == [Placeholder] * len(lost) + [str]
    assert next(numbers) == 0


def test_a_placeholder_is_inert_until_a_value_is_needed():
    placeholder = Placeholder("some.Client")
    with placeholder.session() as session:
        session.rows["key"] = session.table.insert(1, retry=True)
    assert "some.Client" in shipping.used_placeholders()
    for need in (list, len, bool, int, float, next, np.asarray, lambda x: x[0], lambda x: 1 + x, lambda x: x < 1):
        with pytest.raises(PlaceholderError, match=r"some\.Client"):
            need(placeholder.size)


def test_a_users_getstate_runs_only_if_an_attribute_would_be_lost(there):
    Path("lines").write_text("one\n")

    class Closing(Dataset):
        def __getstate__(self):
            self.file.close()
            return {}

    class Reconnecting(Net):
        def __getstate__(self):
            del self.database
            return super().__getstate__()

        def __setstate__(self, state):
            super().__setstate__(state)
            self.database = sqlite3.connect(":memory:")

    def look(value):
        dataset, module = value
        return dataset.file.read(), module.database.execute("select 1").fetchone(), module.trainer.max_epochs

    dataset = Closing()
    module = Reconnecting()
    module.trainer = pl.Trainer(max_epochs=5, accelerator="cpu")
    with open("lines") as dataset.file, contextlib.closing(sqlite3.connect(":memory:")) as module.database:
        assert there((dataset, module), look) == ("one\n", (1,), 5)
        assert not dataset.file.closed and module.database


def test_a_scripts_classes_closures_and_awkward_graphs(there):
    main = script("""
import dataclasses, enum, functools, torch
SCALE = 3
class Mode(enum.Enum):
    FAST = 1
@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    mode: Mode
@functools.lru_cache
def scaled(x):
    return x * SCALE
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
    def forward(self, x):
        return scaled(x)
class Node:
    def __hash__(self):
        return hash(self.name)
class Link:
    pass
def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add, lambda: count
""")
    node = main.Node()
    node.name = "node"
    node.peers = {node}
    chain = None
    for _ in range(3000):
        link = main.Link()
        link.next = chain
        chain = link
    model = main.Model()

    def look(value):
        config, model, reference, proxy, node, chain, (add, read) = value
        add()
        length = 0
        while chain is not None:
            chain = chain.next
            length += 1
        return config.mode.name, proxy(2), reference() is model, node in node.peers, length, read()

    value = (main.Config(main.Mode.FAST), model, weakref.ref(model), weakref.proxy(model), node, chain, main.counter())
    assert there(value, look) == look(copy_of(value)) == look(value) == ("FAST", 6, True, True, 3000, 1)


def compiled_models():
    in_place = nn.Linear(8, 8)
    in_place.compile(backend="eager")
    method = nn.Linear(8, 8)
    method.forward = torch.compile(method.forward, backend="eager")
    return [torch.compile(nn.Linear(8, 8), backend="eager"), in_place, method]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.slow
def test_compiled_and_scripted_modules_run_on_their_own_weights(there):
    layers = nn.Sequential(nn.Linear(8, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 8, bias=False))
    models = list(compiled_models())
    if hasattr(torch.jit, "script"):
        models += [torch.jit.script(layers), torch.jit.trace(layers, torch.ones(2, 8))]
        assert len(dumps(models[-2])) < 100000
    function = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    models[0](torch.ones(2, 8))

    def look(value):
        models, function = value
        for model in models:
            model(torch.ones(2, 8)).sum().backward()
            assert all(weight.grad is not None for weight in model.parameters())
        return function(torch.zeros(())).item()

    assert there((models, function), look) == look(copy_of((models, function))) == 1
    assert all(weight.grad is None for model in models for weight in model.parameters())


@pytest.mark.slow
def test_quantized_weights_arrive_without_their_values(there):
    import bitsandbytes
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    wrapped = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 8))
    quantize_(wrapped[0], Int8WeightOnlyConfig())
    packed = nn.Sequential(bitsandbytes.nn.Linear4bit(1024, 1024, quant_type="nf4"), nn.Linear(1024, 8)).to("cpu")

    def look(models):
        return [(type(model[0].weight).__name__, peak(model, (2, 1024))) for model in models]

    data = dumps([wrapped, packed])
    assert len(data) < 100000
    assert there(data, look) == look(copy_of([wrapped, packed])) == look([wrapped, packed])


def test_a_copy_has_new_tensors_over_the_same_storages_and_dispatches_nothing(tmp_path):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    class Owner:
        def __del__(self):
            seen.append("finalized")

    seen = []
    module = Net()
    weight = module.layers[0].weight
    weight.grad = torch.ones_like(weight)
    weight.register_hook(lambda grad: grad * 0)
    module.product = weight * 2
    module.sparse = torch.eye(2).to_sparse()
    module.small = np.zeros(3)
    module.large = np.zeros(MIB)
    module.stream = (number for number in range(3))
    module.read = lambda: module.small
    owner = Owner()
    with Watcher():
        copy, _ = copy_of((module, owner))
    del _
    assert seen == []
    new = copy.layers[0].weight
    assert type(copy) is Net and type(new) is nn.Parameter and new is not weight and new.grad is not weight.grad
    assert new.untyped_storage() is weight.untyped_storage()
    assert new.grad.untyped_storage() is weight.grad.untyped_storage()
    assert copy.product.requires_grad and copy.product.grad_fn is None
    assert copy.sparse is not module.sparse and copy.sparse._values().data_ptr() == module.sparse._values().data_ptr()
    assert copy.large is module.large and copy.stream is module.stream
    assert copy.read() is copy.small is not module.small
    assert not torch.autograd.grad(new.sum(), new)[0].any()


def test_settings_and_random_states_travel(there):
    def look(value):
        before = read_settings()
        apply_settings(value)
        try:
            flags = torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch._C._get_cudnn_benchmark()
            attention = torch._C._get_flash_sdp_enabled(), torch._C._get_sdp_priority_order()[0]
            draws = random.random(), np.random.rand(), torch.rand(()).item()
            return flags, attention, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), draws
        finally:
            apply_settings(before)

    original = read_settings()
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.set_num_threads(2)
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = True
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            changed = read_settings()
        draws = random.random(), np.random.rand(), torch.rand(()).item()
    finally:
        apply_settings(original)
    assert read_settings() == original
    assert there(changed, look) == ((torch.float64, "high", True), (False, SDPBackend.MATH.value), 2, True, draws)


@pytest.mark.cuda
def test_a_run_on_a_gpu_arrives_on_the_cpu_and_nothing_is_allocated():
    def act(trainer, batch):
        weight = trainer.lightning_module.layers[0].weight
        table = torch.arange(12).reshape(3, 4).cuda()
        value = (trainer, table.t()[1:], torch.cuda.Stream(), torch.Generator("cuda"))
        before = torch.cuda.memory_stats()
        data = dumps(value)
        copy = copy_of(value)[0]
        assert torch.cuda.memory_stats() == before
        assert copy.lightning_module.layers[0].weight.untyped_storage() is weight.untyped_storage()
        received, view, stream, generator = loads(data)
        assert torch.cuda.memory_stats() == before
        new = received.lightning_module.layers[0].weight
        assert new.is_cpu and new.grad.is_cpu and received.optimizers[0].state[new]["exp_avg"].is_cpu
        assert location_in_sender(new.untyped_storage()) == ("cuda", weight.untyped_storage().data_ptr())
        assert view.tolist() == torch.arange(12).reshape(3, 4).t()[1:].tolist()
        assert type(stream) is Placeholder and generator.device.type == "cpu"
        Path("checked").touch()

    fit(act, accelerator="cuda", devices=1, precision="bf16-mixed")
    assert Path("checked").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="no file's name has a quotation mark there")
def test_the_macos_profile_names_the_real_folder_and_quotes_it(tmp_path):
    folder = tmp_path / 'a "b"'
    folder.mkdir()
    (tmp_path / "link").symlink_to(folder)
    rules = macos.profile(str(tmp_path / "link"), network=False)
    assert f'(allow file-write* (subpath "{tmp_path.resolve()}/a \\"b\\""))' in rules
    assert "(deny network*)" in rules and "network" not in macos.profile("/scratch", network=True)


@pytest.mark.skipif(sys.platform != "linux", reason="would seal the process that runs the tests")
def test_another_platforms_protection_raises_os_error(tmp_path):
    for platform in (macos, windows):
        with pytest.raises(OSError):
            platform.forbid_writes(str(tmp_path))
    assert ctypes.sizeof(windows._ExtendedLimits) == 144  # As in winnt.h, for 64 bits.


def test_a_placeholder_is_one_in_a_copy_too():
    arrived = shipping.loads(shipping.dumps({"steps": (step for step in range(3))}))
    assert repr(shipping.copy_of(arrived)["steps"]) == "<placeholder for generator>"
