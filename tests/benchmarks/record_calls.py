"""Record what single calls of cuDNN and cuFFT allocate on this machine's GPU.

    python -m tests.benchmarks.record_calls convolution tests/benchmarks/recordings --seeds 0 500

For each pass of each call it writes the sizes that were asked of torch's allocator, in order, and negative when they
were freed. This file shares no code with the package.
"""

import argparse
import gc
import gzip
import json
import re
import time
import warnings
from pathlib import Path

import torch

from tests.benchmarks import library_calls
from tests.null_gpu import is_emulated

SIGNS = {"alloc": 1, "free_requested": -1}


def allocations_in(run):
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    result = run()
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    del result
    if any(event["action"] == "oom" for event in events):
        raise torch.OutOfMemoryError("The GPU had no room for the first plan.")
    return [SIGNS[event["action"]] * event["size"] for event in events if event["action"] in SIGNS]


def record(kind, seed):
    entry = {"seed": seed, "call": (call := library_calls.draw(kind, seed)), "passes": {}}
    try:
        with library_calls.settings_of(call):
            for name, run in library_calls.passes_of(kind, call, "cuda").items():
                entry["passes"][name] = allocations_in(run)
    except RuntimeError as error:
        entry["error"] = str(error)[:120]
    # Autograd's thread may keep the tensors of a backward pass until its next one.
    start_the_libraries()
    gc.collect()
    torch.cuda.empty_cache()
    return entry


def start_the_libraries():
    """Have cuBLAS take the workspaces that outlive a call, before the first call is recorded."""
    weight = torch.ones(8, 8, device="cuda", requires_grad=True)
    torch.addmm(weight[0], weight, weight).sum().backward()
    torch.cuda.synchronize()


def recording_of(kind, calls):
    card = torch.cuda.get_device_properties(0)
    return {
        "name": card.name,
        "total_bytes": card.total_memory,
        "capability": [card.major, card.minor],
        "multiprocessors": card.multi_processor_count,
        "emulated": is_emulated(),
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
        "kind": kind,
        "calls": calls,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=library_calls.KINDS)
    parser.add_argument("folder", type=Path, help="where the recording goes")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 300], metavar=("FIRST", "END"))
    parser.add_argument("--seconds", type=float, default=240, help="no call starts after this")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    start_the_libraries()
    gc.freeze()

    started, calls = time.monotonic(), []
    for seed in range(*options.seeds):
        if time.monotonic() - started < options.seconds:
            calls.append(record(options.kind, seed))

    recording = recording_of(options.kind, calls)
    stem = f"{recording['name']} torch {torch.__version__} {options.kind} {options.seeds[0]}"
    stem = re.sub(r"[^\w.]+", "-", stem).lower()
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / f"{stem}.json.gz"
    path.write_bytes(gzip.compress(json.dumps(recording, separators=(",", ":")).encode(), mtime=0))
    print(f"Wrote {len(calls)} calls to {path}, of which {sum('error' in call for call in calls)} failed.")


if __name__ == "__main__":
    main()
