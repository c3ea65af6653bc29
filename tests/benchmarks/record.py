"""Record real `Trainer.fit` runs on this machine's GPU beside their estimates, and check verdicts against real OOMs.

    python -m tests.benchmarks.record tests/benchmarks/recordings

It needs torchvision, transformers and peft, and downloads nothing. Commit the file that it writes: the CPU tests
replay it.
"""

import argparse
import fnmatch
import json
import logging
import os
import re
import sys
import time
import traceback
import warnings
from importlib.metadata import version
from pathlib import Path

import torch

from lightning_memsize import MemSizeCallback, estimate
from tests.benchmarks import gpu_truth
from tests.benchmarks.gpu_cases import CASES
from tests.null_gpu import is_emulated

MIB = 2**20
# No case starts after this, so that the whole command ends within eight minutes.
LAST_START_SECONDS = 420
# Far enough below the measured peak that doing without cuDNN's workspaces rarely saves the run.
TOO_LITTLE = 0.9


def describe(meter):
    machine = {"accelerator": meter.accelerator, "name": "cpu"}
    if meter.accelerator == "cuda":
        card = torch.cuda.get_device_properties(0)
        machine.update(
            name=card.name,
            total_bytes=card.total_memory,
            capability=[card.major, card.minor],
            multiprocessors=card.multi_processor_count,
            cudnn=torch.backends.cudnn.version(),
            emulated=is_emulated(),
        )
    settings = re.compile(r"PYTORCH_\w*ALLOC_CONF|(TORCH_)?(CUBLAS|CUDNN)\w*_(WORKSPACE|WSCAP|SDPA)\w*")
    return {
        **machine,
        "versions": {name: version(name) for name in ("torch", "lightning")},
        "environment": {name: value for name, value in os.environ.items() if settings.fullmatch(name)},
    }


def verdict_under(limit_bytes, meter, case, module, batch):
    """What the callback says, left to find the limit for itself, and what then really happens."""
    with meter.limited(limit_bytes) as budget:
        callback = MemSizeCallback(budget=budget, verbose=False)
        survived = gpu_truth.fit(meter, case, module, batch, callback)
    return {
        "limit_bytes": limit_bytes,
        "budget_bytes": callback.estimate.budget_bytes,
        "required_bytes": callback.estimate.required_bytes,
        "fits": callback.estimate.fits,
        "survived": survived if meter.accelerator == "cuda" else None,
        "callback_phases": dict(callback.measured),
    }


def record_case(meter, case):
    module, batch = case.build(tiny=meter.accelerator == "cpu")
    measured = gpu_truth.measure(meter, case, module, batch)
    if measured is None:
        return {"skipped": "it does not fit on this device"}
    options = {"precision": case.precision, "accumulate_grad_batches": case.accumulate}
    predicted = estimate(module, batch, device=meter.accelerator, **options).to_dict()
    short = verdict_under(int(TOO_LITTLE * measured["peak_bytes"]), meter, case, module, batch)
    # The callback knows the length of the run, and may ask for more. One more of the allocator's small segments is
    # added, since a fraction cannot name a limit to the byte.
    required_bytes = max(predicted["required_bytes"], short["required_bytes"])
    enough = verdict_under(required_bytes + 2 * MIB, meter, case, module, batch)
    return {
        "library_version": version(case.library),
        "measured": measured,
        "predicted": {name: predicted[name] for name in (*measured, "required_bytes", "method", "notes")},
        "verdicts": [enough, short],
    }


def went_wrong(result):
    """It failed, or it was said to fit and did not."""
    verdicts = result.get("verdicts", ())
    return "error" in result or any(verdict["fits"] and verdict["survived"] is False for verdict in verdicts)


def summary(result):
    if "measured" not in result:
        return result.get("skipped") or result["error"]
    measured, predicted = result["measured"], result["predicted"]
    errors = {
        name.removesuffix("_bytes"): predicted[name] / measured[name] for name in ("peak_bytes", "reserved_bytes")
    }
    errors |= {name: predicted["phases"].get(name, 0) / size for name, size in measured["phases"].items()}
    figures = ", ".join(f"{name} {ratio - 1:+.1%}" for name, ratio in errors.items())
    verdicts = "; ".join(f"fits={verdict['fits']} survived={verdict['survived']}" for verdict in result["verdicts"])
    return f"{measured['peak_bytes'] / MIB:8,.1f} MiB  {figures}; {verdicts}"


def main(arguments=None):
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the recording goes")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="PATTERN", help='such as "lstm*"; all by default')
    parser.add_argument("--cpu", action="store_true", help="try the recorder out with tiny models, without a GPU")
    options = parser.parse_args(arguments)
    names = [name for name in CASES if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.cases)]
    if not names:
        parser.error(f"no case matches {' '.join(options.cases)}. The cases are: {', '.join(CASES)}.")
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Pass --cpu to try the recorder out without one.")

    meter = gpu_truth.CpuMeter() if options.cpu else gpu_truth.CudaMeter()
    recording = {**describe(meter), "cases": {}}
    stem = re.sub(r"[^\w.]+", "-", f"{recording['name']} torch {recording['versions']['torch']}").lower()
    path = options.folder / f"{stem}.json"
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if time.monotonic() - started > LAST_START_SECONDS:
            result = {"skipped": "the time was up"}
        else:
            try:
                result = record_case(meter, CASES[name])
            except Exception as error:  # Time on a GPU is scarce, so the other cases still run.
                traceback.print_exc()
                result = {"error": f"{type(error).__name__}: {error}"}
        recording["cases"][name] = result
        path.write_text(json.dumps(recording, indent=1) + "\n")
        print(f"{name:24}{summary(result)}", flush=True)
    print(f"Wrote {path} in {time.monotonic() - started:.0f} s.")
    return int(any(map(went_wrong, recording["cases"].values())))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    sys.exit(main())
