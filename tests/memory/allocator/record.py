"""Record the real allocator on the emulated GPU, into `traces/`: python -m tests.memory.allocator.record

Only the driver under the allocator is emulated. This file shares no code with the package.
"""

import gzip
import json
import os
from dataclasses import replace

import lightning.pytorch as pl
import torch

from tests.benchmarks.random_runs import draw, fit
from tests.memory.allocator.recordings import OURS
from tests.null_gpu.server import Emulator

BASE = replace(draw(0), strategy="single", ranks=1, width=512, depth=2, length=256, classes=8192, card="A100", mib=None)
BASE = replace(BASE, batch_size=24, validation_size=17, samples=60, accumulate=1, sanity_batches=2, varies=False)
RUNS = {
    "language": replace(BASE, model="language", precision="bf16-mixed", optimizer="AdamW"),
    "changing-lengths": replace(BASE, model="language", precision="32-true", optimizer="fused", varies=True),
    "convolutional": replace(BASE, model="convolutional", width=64, length=96, precision="16-mixed", optimizer="SGD"),
    "ddp": replace(BASE, model="mlp", strategy="ddp", ranks=2, accumulate=2, precision="32-true", optimizer="SGD"),
    "fsdp": replace(BASE, model="encoder", strategy="fsdp", ranks=2, precision="32-true", optimizer="fused"),
}
EXPANDABLE = ("language", "changing-lengths")


class Snapshot(pl.Callback):
    def on_train_end(self, trainer, module):
        self.snapshot = torch.cuda.memory._snapshot()


def recorded(name, expandable):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"
    torch.cuda.memory._record_memory_history(context=None)
    fit(RUNS[name], end := Snapshot())
    snapshot, streams = end.snapshot, {0: 0}
    events = [
        [event["action"], event["size"], event.get("addr"), streams.setdefault(event["stream"], len(streams))]
        for event in snapshot["device_traces"][0]
        if event["action"] not in ("free_requested", "snapshot")
    ]
    segments = [
        {
            **{key: segment[key] for key in ("address", "total_size", "segment_type")},
            "stream": streams[segment["stream"]],
            "blocks": [[block["size"], block["requested_size"], block["state"]] for block in segment["blocks"]],
        }
        for segment in snapshot["segments"]
    ]
    meta = {"peak_reserved_bytes": torch.cuda.max_memory_reserved(), "torch": str(torch.__version__)}
    return {"meta": meta, "start_segments": [], "events": events, "end_segments": segments}


def main():
    OURS.mkdir(exist_ok=True)
    index = []
    with Emulator() as emulator:
        for name, expandable in [*((name, False) for name in RUNS), *((name, True) for name in EXPANDABLE)]:
            recording = emulator.call(recorded, name, expandable, **RUNS[name].device)
            name = f"emulated-{name}{'-expandable' * expandable}"
            text = json.dumps(recording, separators=(",", ":"))
            (OURS / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
            streams = len({event[3] for event in recording["events"]})
            entry = {"name": name, "expandable_segments": expandable, "starts_empty": True, "streams": streams}
            index.append({**entry, "ties_by_age": torch.__version__ >= "2.14"})
    (OURS / "index.json").write_text(json.dumps(index, indent=1) + "\n")


if __name__ == "__main__":
    from tests.memory.allocator import record  # So that its functions pickle under the module's own name.

    record.main()
