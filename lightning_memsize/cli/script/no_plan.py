"""The error message for a script that has ended or failed before there was anything to plan."""

from lightning_memsize.cli.options import KEEP_WRITES, Options
from lightning_memsize.cli.script.execution import Ending
from lightning_memsize.cli.script.trainer_calls import TrainerCalls

_OUR_FAULT = (
    "{} could not be followed: lightning-memsize itself {}, which may well be no fault of the script. "
    "lightning_memsize.estimate() plans a model without running a script."
)


def why_no_plan(ending: Ending, calls: TrainerCalls, options: Options, *, has_hollow_tensors: bool) -> str:
    """Return a message that says how the script has ended, how far it had come, and what the user could try."""
    if ending.is_our_fault:
        return _OUR_FAULT.format(options.script, ending.description)
    sentences = [f"{options.script} {ending.description} {_how_far_it_came(ending, calls, options)}."]
    if hint := _hint(ending, calls, has_hollow_tensors):
        sentences.append(hint)
    if not ending.is_normal and not options.keep_writes:
        sentences.append(KEEP_WRITES)
    return " ".join(sentences)


def _how_far_it_came(ending: Ending, calls: TrainerCalls, options: Options) -> str:
    if calls.entered is not None:
        return f"before Trainer.{calls.entered}() had finished its setup"
    awaited_call = f"Trainer.{options.stage or 'fit'}()"
    if not calls.skipped:
        awaited_call += " or backward()"
    if ending.is_normal:
        return f"without calling {awaited_call}"
    return f"before calling {awaited_call}"


def _hint(ending: Ending, calls: TrainerCalls, has_hollow_tensors: bool) -> str | None:
    """Return a sentence on the likeliest cause, if there is one."""
    if calls.entered is not None:
        if ending.is_normal:
            return "The script must have caught an error from it."
        return None
    if calls.skipped:
        stage = calls.skipped[0]
        return f"Its {stage}() was skipped, with no results: --stage {stage} plans it."
    if ending.is_normal:
        return "Check its arguments. If it starts another script to train, name that one."
    # The error names one of torchrun's variables, as the KeyError from `os.environ["LOCAL_RANK"]` does.
    if "RANK" in ending.description or "WORLD_SIZE" in ending.description:
        return "If it is meant for torchrun, give the number of devices with --devices."
    if has_hollow_tensors:
        return "If it runs without this command, the cause is that weights and GPU are not real here."
    return None
