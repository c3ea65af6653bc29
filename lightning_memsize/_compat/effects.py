"""Every effect that the package has on the process or on someone else's object, with who sees it and for how long.

A patch takes its member of `Effect` as an argument. Code that has an effect without a patch names the member in a
comment. tests/compat checks that each member is used, and that each one that is named exists.
"""

from enum import Enum


class Effect(Enum):
    """One effect, as a scope and a description. The comment above each group says how long its effects last.

    The scope is "thread" if other threads see no change, "object" if only one instance changes, and otherwise
    "process". `patching.patch` goes by the scope. The description is only for the reader, but it must be unique, since
    Enum takes members of equal value for one.
    """

    def __init__(self, scope: str, description: str) -> None:
        self.scope = scope

    # In a sealed process, for as long as it lives.
    SILENCE = "process", "input, debuggers, experiment trackers and torch.save do nothing"
    THROWAWAY_FILES = "process", "writes go to the scratch folder, and are read back from there"
    OFFLINE = "process", "a connection ends the rehearsal, and no process or port opens where the system allows it"
    NO_WORKERS = "process", "every DataLoader reads on the calling thread"
    NO_OTHER_THREADS = "thread", "pools work inline, no queue is full, and waits are bounded"
    ONE_THREAD = "process", "torch computes on one thread, and still reports the parent's number"
    NO_DRIVER = "process", "torch.cuda never reaches the driver"
    LATER_EPOCH = "process", "Trainer.current_epoch reports a later epoch while a loader is built again"
    MUTED_LOGGERS = "object", "the Trainer's loggers drop what a dataloader hook gives them"

    # In a sealed process, while a step is rehearsed.
    INLINE_THREADS = "thread", "threads that the user's code starts run on the rehearsing one"
    FAKE_CUDA = "thread", "torch.cuda, cuDNN and autocast answer for the planned GPU, and touch no real one"
    LABELS = "thread", "global module and optimizer hooks, backward's entry and saved_tensors_hooks report to us"
    NO_ACCELERATOR = "thread", "the GPU has no stream to capture or wait for, so that asking starts no context"
    MPS_AUTOCAST = "thread", "autocast for MPS is that of the device that is rehearsed"
    RANDOM_STATE = "thread", "a copy of the CPU's random state counts towards a CPU's memory"
    HIDDEN_MODE = "thread", "has_torch_function overlooks our function mode, and higher-order ops our dispatch key"
    HOLLOW_WRAPPERS = "thread", "a new tensor subclass is on the CPU, like the hollow tensors in it"
    LIBRARIES = (
        "thread",
        "Triton launches nothing, no weights are loaded; attention, paging, generate() are followed",
    )
    NO_ENTRY_POINTS = "thread", "a new Trainer loads no callbacks from other packages"
    ONE_RANK = "thread", "collectives, new groups, SyncBatchNorm, ZeRO and fully_shard stay local"
    NO_PLOTS_OR_PROFILERS = "thread", "torch's profiler or a plot ends a rehearsed hook"
    RANDOM_CHOICES = "thread", "the user's draws from random and numpy.random fall at their extremes"
    PROBED_STEP = "object", "the module's step and its log report how their values depend on the samples"
    NO_KERNELS = "thread", "DeepSpeed's optimizers are built without their kernels, and only allocate their state"
    FAKE_GROUP = "process", "a fake default process group, if there is none; the command has one too"
    FAKE_STREAMS = "process", "streams, events and generators are fake, but other threads still get real ones"
    TENSOR_CLASSES = "process", "torch.cuda.FloatTensor and its like make hollow tensors on the planned GPU"
    DTENSOR_SEED = "process", "random ops on DTensors leave the ranks' common seed alone"
    HOST_FLAGS = "process", "transformers forgets its stand-ins for flash-attn and, for a GPU, any MPS, XPU or NPU"
    COMPILE = "process", "to follow torch.compile, Inductor builds no kernels"

    # In the user's process, from first use on.
    RULE_KEY = "process", "the dispatch key TESTING_ONLY_GenericMode falls through"
    FORK_HANDLER = "process", "a forked child stops recording the CPU allocator"
    CARRIED_PEAKS = "process", "torch's memory statistics for CUDA include the peaks that our resets erased"
    SAMPLER_FORK_HANDLER = "process", "a forked child forgets its parent's size and sampling thread"
    OLD_MODULES = "process", "sys.modules has entries for the modules that the first release's pickles name"

    # During the live run.
    PEAK_RESETS = "process", "CUDA's peak counters are reset, which only C++ code can see"
    RSS_SAMPLER = "process", "on a CPU, a daemon thread reads the process's size every few milliseconds"
    PROFILER = "process", "in a recorded CPU batch the legacy profiler runs, yields to others, and mutes c10's warnings"
    WANDB_ROW = "thread", "while we write to a WandbLogger, its run's log commits no row"
    SETUP_HOOK = "object", "strategy.setup plans first"
    SCALING = "object", "loops take resized loaders; the Trainer's converted settings last until its next run"
    CUTTING = "object", "the optimizer's closure and the strategy's inference steps run over micro-batches"
    SAVINGS = "object", "while a step runs, blocks are checkpointed and the head's logits are lazy"
    HELD_LOGS = "object", "while a step runs that may be cut or repeated, the module's log holds its calls back"
    MUTED_HOOKS = "thread", "the hooks around backward are not called for a micro-batch before the last"
    WATCHED_DDP = "object", "DDP reports when it calls the module, and is bypassed while a reduction is unfinished"
    DIVERTED_GRADIENTS = "process", "while DDP's reduction is unfinished, backward adds up gradients without telling it"
    SPAWN_RESULTS = "object", "a spawned rank's launcher also returns the callback's results"

    # In the command's sealed process.
    SCRIPT_TRAINER = "process", "Trainers get fake hardware, stop before they train, and print no banners"
    SCRIPT_OPTIONS = "process", "argparse reports the options that the script defines"
    SCRIPT_GPU = "process", "torch.cuda describes the planned GPU, and what is moved there or is large is hollow"
    SCRIPT_LOOP = "process", "loaders, modules, optimizers and backward report to us, and nothing is really trained"
    SCRIPT_RANKS = "process", "the script is rank 0: groups are fake, and DDP, FSDP and spawn only note their arguments"
    SCRIPT_FILES = "process", "hollow tensors are never saved"
    SCRIPT_ENVIRONMENT = "process", "W&B is disabled, and a Python that the script starts refuses to train"
    FAKE_DEEPSPEED = "process", "DeepSpeedStrategy can be built without DeepSpeed"
    END_OF_LOOP = "thread", "a trace function ends the script where it leaves its training loop"
