"""Run a Python program on the emulated GPU: python -m tests.null_gpu [options] script.py"""

import argparse
import os
import sys

from tests.null_gpu import library

parser = argparse.ArgumentParser(prog="python -m tests.null_gpu", description=__doc__)
parser.add_argument("--card", default="A100", choices=library.CARDS)
parser.add_argument("--mib", type=int, help="total memory, in place of the card's")
parser.add_argument("--context-mib", type=int, default=500, help="taken from a device when it is first used")
parser.add_argument("--count", type=int, default=1, help="number of devices")
parser.add_argument("--lag", action="store_true", help="the device does nothing until the host waits for it")
parser.add_argument("program", nargs=argparse.REMAINDER, help="what would follow `python`; put -- before -m or -c")
options = vars(parser.parse_args())
program = options.pop("program")
if reason := library.obstacle():
    parser.error(reason)
os.execve(sys.executable, [sys.executable, *program[program[:1] == ["--"] :]], library.environment(**options))
