"""Scripts that call `from_pretrained`: planned from the config, and then really loaded on the emulated GPU.

python -m tests.benchmarks.pretrained      (downloads two small models)
"""

import os
import tempfile
from itertools import product

from tests.benchmarks.own_loops import CARD, LOOPS, planned, real_peak
from tests.null_gpu.server import Emulator

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
WAYS = ("init float32", "configure_model float32", "init bfloat16 eager device_map", "loop bfloat16 4bit device_map")

if __name__ == "__main__":
    with Emulator() as emulator, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for model, way in product(MODELS, WAYS):
            command = [str(LOOPS / "pretrained.py"), model, *way.split()]
            error = planned(command)["peak_bytes"] / emulator.call(real_peak, command, card=CARD) - 1
            print(f"{model:<38} {way:<32} {error:+.2%}", flush=True)
