"""What the command leaves behind: none of the script's writes, no process and no scratch folder."""

import json
import multiprocessing
import signal
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import matplotlib
import psutil
import pytest

from lightning_memsize.cli import main
from lightning_memsize.isolation import forking, landlock
from tests.cli.scripts import files_written, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses libc, a shell and Linux's seals")

FIT = "pl.Trainer(accelerator='gpu', devices=1).fit(Model(), loader())\n"
STEP = "net(x.cuda()).sum().backward(); optimizer.step(); optimizer.zero_grad()"
OPTIMIZER = "net = Model().net.cuda()\noptimizer = torch.optim.SGD(net.parameters())\n"
LOOP = f"{OPTIMIZER}for (x,) in loader():\n    {STEP}\n"
IMPORTS = "import atexit, ctypes, multiprocessing, os, shutil, sqlite3, subprocess, time\nfrom pathlib import Path\n"

CHANGES_FILES = """
Path("old/results.csv").unlink()
Path("run").mkdir()
Path("run/config.txt").write_text("new")
with open("log.txt", "a") as log:
    log.write(" and more")
os.rename("best.pt", "run/previous.pt")
torch.save(torch.arange(3), "best.pt")
with sqlite3.connect("runs.db") as database:
    database.execute("create table runs as select 7")
os.chmod("log.txt", 0o600)

assert os.listdir("old") == [] and sorted(os.listdir("run")) == ["config.txt", "previous.pt"]
assert Path("log.txt").read_text() == "precious and more" and Path("run/previous.pt").read_text() == "precious"
assert torch.load("best.pt").tolist() == [0, 1, 2]
assert sqlite3.connect("runs.db").execute("select * from runs").fetchall() == [(7,)]

libc = ctypes.CDLL(None)
libc.unlink(b"best.pt"), libc.truncate(b"log.txt", 0), libc.mkdir(b"from_c", 0o777), libc.creat(b"log.txt", 0o666)
os.system("rm -r old; echo lost > log.txt; chmod 0 best.pt; touch log.txt from_shell")
"""


def script_of(*parts):
    return IMPORTS + "".join(map(textwrap.dedent, parts))


def contents_of(folder):
    """Return the mode of every path below a folder, and a file's time and bytes."""
    return {
        path: (path.stat().st_mode, path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()))
        for path in Path(folder).rglob("*")
    }


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")}


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    # Lightning imports matplotlib, which would take seconds to list the fonts in an empty cache.
    monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_XET_CACHE", "HF_MODULES_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def seal(request, monkeypatch):
    if request.param == "seccomp":
        monkeypatch.setattr(landlock, "version", lambda: 0)
    if request.param == "spawned":
        monkeypatch.setattr(forking, "IS_SUPPORTED", False)


@pytest.mark.parametrize(
    ("seal", "training"),
    [("default", FIT), ("default", LOOP), ("seccomp", LOOP), ("spawned", FIT)],
    ids=["Trainer", "own loop", "seccomp", "spawned"],
    indirect=["seal"],
)
def test_no_file_changes_and_the_script_reads_back_what_it_wrote(seal, training, capfd):
    Path("old").mkdir()
    for name in ("old/results.csv", "log.txt", "best.pt"):
        Path(name).write_text("precious")
    script = write_script(script_of(CHANGES_FILES, training))
    before = contents_of(".")
    assert main(["--json", "--gpu", "L4", script]) == 0
    plan = json.loads(capfd.readouterr().out)
    assert (plan["method"], plan["notes"]) == ("traced", [])
    assert contents_of(".") == before


@pytest.mark.parametrize("seal", ["default", "seccomp"], indirect=True)
def test_a_first_download_stays_in_its_cache_until_a_made_up_value_is_read(seal, planned, cache_home):
    Path("weights.bin").write_text("downloaded")
    body = """
        cache = Path(torch.hub.get_dir())
        cache.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(Path("weights.bin").resolve().as_uri(), str(cache / "weights.bin"))
        Path(os.environ["XDG_CACHE_HOME"], "my_run.txt").write_text("no download")
        features = open(cache / "features.txt", "w")

        value = Model().cuda().net[0].weight.sum().item()
        print(value, file=features, flush=True)
        (cache / "later.txt").write_text(str(value))
        (cache / "weights.bin").write_text(str(value))
        os.system(f"echo {value} > {cache}/from_shell.txt")
        assert (cache / "later.txt").read_text() == (cache / "features.txt").read_text().strip() == str(value)
    """
    planned(script_of(body, FIT), "--gpu", "L4")
    assert names_in(cache_home) == {"torch", "torch/hub", "torch/hub/weights.bin", "torch/hub/features.txt"}
    assert (cache_home / "torch/hub/weights.bin").read_text() == "downloaded"
    assert (cache_home / "torch/hub/features.txt").read_text() == ""


def test_a_made_up_value_from_a_worker_stays_out_of_the_cache(planned, cache_home):
    body = """
        encoder = torch.nn.Linear(2**14, 2**14)
        ours, theirs = multiprocessing.Pipe()
        def encode():
            theirs.send(encoder(torch.ones(2**14)).sum().item())
        multiprocessing.get_context("fork").Process(target=encode).start()
        assert ours.poll(60)
        Path(torch.hub.get_dir(), "features.txt").write_text(str(ours.recv()))
    """
    planned(script_of(body, FIT), "--gpu", "L4")
    assert names_in(cache_home) == set()


@pytest.mark.parametrize(
    "training",
    [
        "pl.Trainer(accelerator='gpu', devices=1).fit(Model(), loader())",
        f"for (x,) in loader(): {STEP}",
        f"for epoch in range(1):\n        for (x,) in loader(): {STEP}",
        f"x = torch.ones(8, 16)\n    for _ in range(4): {STEP}",
        "epoch()",
    ],
    ids=["Trainer", "one loop", "one epoch", "no loader", "in a function"],
)
def test_nothing_after_training_runs(planned, training):
    """Such code could leave no trace in a file, so it ends its process, which would cost the plan."""
    body = f"""
def epoch():
    for (x,) in loader(): {STEP}
    os._exit(3)
atexit.register(os._exit, 4)
try:
    {training}
    os._exit(5)
finally:
    os._exit(6)
"""
    assert planned(script_of(OPTIMIZER, body), "--gpu", "L4").fits


def test_keep_writes_is_named_in_the_error_and_lets_set_up_write(command):
    body = """
        os.makedirs("data", exist_ok=True)
        subprocess.run("echo 8 > data/size.txt", shell=True, check=True)
        assert Path("data/size.txt").read_text() == "8\\n"
    """
    status, _, err = command(script_of(body, LOOP), "--gpu", "L4")
    assert (status, "--keep-writes" in err.splitlines()[-1], files_written()) == (2, True, set())
    status, _, err = command(script_of(body, LOOP), "--gpu", "L4", "--keep-writes")
    assert (status, "--keep-writes" in err, files_written()) == (0, False, {"data", "data/size.txt"})


def test_keep_writes_is_named_when_only_the_samples_are_missing(command):
    body = """
        class Unpacked(torch.utils.data.Dataset):
            def __len__(self):
                return 64
            def __getitem__(self, index):
                return (torch.ones(int(Path("width.txt").read_text())),)

        os.system("echo 16 > width.txt")
        pl.Trainer(accelerator="gpu", devices=1).fit(Model(), DataLoader(Unpacked(), 8))
    """
    status, _, err = command(script_of(body), "--gpu", "L4")
    assert (status, "--keep-writes" in err) == (2, True)
    assert command(script_of(body), "--gpu", "L4", "--keep-writes")[0] == 0


@pytest.mark.parametrize(
    "rest",
    [
        f"save(Model().cuda().net[0].weight.sum().item())\n{FIT}",
        f"{OPTIMIZER}for (x,) in loader():\n    save('loss')\n    {STEP}\nsave('end')",
        f"Model.on_train_batch_end = Model.on_fit_start = lambda *_: save('hook')\n{FIT}",
        f"save(pl.Trainer().validate(Model(), loader()))\n{FIT}",
        f"import lightning\nsave(lightning.Fabric().load('best.ckpt'))\n{FIT}",
    ],
    ids=["set-up", "own loop", "hooks", "skipped call", "skipped checkpoint"],
)
def test_keep_writes_keeps_made_up_values_out_of_files(planned, rest):
    body = """
        import numpy
        log = open("log.txt", "w", buffering=1)
        log.write("set-up\\n")
        table = numpy.memmap("table.bin", "uint8", "w+", shape=1)

        def save(value):
            print(value, file=log)
            table[0] = 1
            table.flush()
            Path("value.txt").write_text(str(value))
            os.system("echo made up >> log.txt")
    """
    planned(script_of(body, rest), "--gpu", "L4", "--keep-writes")
    assert files_written() == {"log.txt", "table.bin"}
    assert (Path("log.txt").read_text(), Path("table.bin").read_bytes()) == ("set-up\n", b"\0")


@pytest.mark.parametrize("seal", ["default", "seccomp"], indirect=True)
def test_loader_workers_run_and_share_the_scripts_files(seal, planned):
    body = f"""
        class Cached(torch.utils.data.Dataset):
            def __len__(self):
                return 64
            def __getitem__(self, index):
                Path(f"cache/{{index}}.txt").write_text(Path("cache/seed.txt").read_text())
                return (torch.ones(16),)

        torch.multiprocessing.set_start_method("forkserver", force=True)  # The default from Python 3.14.
        os.mkdir("cache")
        Path("cache/seed.txt").write_text("seed")
        data = DataLoader(Cached(), 8, num_workers=2, persistent_workers=True, pin_memory=True, timeout=60)
        assert sum(x.sum() for (x,) in data) == 64 * 16
        assert Path("cache/63.txt").read_text() == "seed"
        net = Model().net.cuda()
        optimizer = torch.optim.SGD(net.parameters())
        for (x,) in data: {STEP}
    """
    assert planned(script_of(body), "--gpu", "L4").batch_size == 8
    assert files_written() == set()


def test_the_script_can_end_a_process_that_it_started(planned):
    body = """
        tool = subprocess.Popen(["sleep", "60"])
        tool.terminate()
        tool.wait(20)
    """
    planned(script_of(body, FIT), "--gpu", "L4")


def wait_for(condition):
    last_moment = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < last_moment
        time.sleep(0.02)


def name_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.name()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_leaves_no_process_and_no_scratch_folder(number, tmp_path_factory, cache_home, monkeypatch):
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    script = write_script(script_of("Path('run.txt').write_text('started')\nsubprocess.run(['sleep', '300'])"))

    def run_as_from_a_shell():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.exit(main([script]))

    command = multiprocessing.get_context("fork").Process(target=run_as_from_a_shell, daemon=True)
    command.start()
    process = psutil.Process(command.pid)
    wait_for(lambda: "sleep" in map(name_of, process.children(recursive=True)))
    started = process.children(recursive=True)
    assert list(temporary.glob("lightning-memsize-*"))
    process.send_signal(number)
    command.join(60)
    assert command.exitcode == 128 + number
    wait_for(lambda: not any(map(is_alive, started)))
    assert (list(temporary.glob("lightning-memsize-*")), names_in(cache_home), files_written()) == ([], set(), set())
