"""From a Trainer to a plan: its worst batch, the batch size that fits, and what else would save memory."""

from lightning_memsize.planning.advice import advise
from lightning_memsize.planning.seam import before_strategy_setup
from lightning_memsize.planning.search import largest_batch
from lightning_memsize.planning.workload import Workload, workload_of, workload_of_job

__all__ = ["Workload", "advise", "before_strategy_setup", "largest_batch", "workload_of", "workload_of_job"]
