"""This module decides whether one rank would cut its batches or resize its loaders. `SizeSearch` finds the sizes."""

from dataclasses import replace

from lightning_memsize.isolation.time_limit import is_out_of_time
from lightning_memsize.plan.search.batch_size import required_at
from lightning_memsize.plan.trainer.planner_results import Choices, Proposal
from lightning_memsize.plan.trainer.size_search import SizeSearch, validation_shares_size
from lightning_memsize.plan.trainer.sizing import Sizer
from lightning_memsize.plan.workload import VALIDATION


def propose(sizer: Sizer, *, grow: bool, max_batch_size: int | None) -> Proposal:
    """Return this rank's choice of sizes: the fewest micro-batches, or with `grow` the largest batch that fits.

    Cutting changes less than resizing, so there are up to two searches:

    1. The first shrinks every role by cutting, except those whose batches are known not to allow that.
    2. The second shrinks every role by resizing. It runs only if the first has met an obstacle, such as a step that
       raises on micro-batches, or has failed because the whole batch stays on the device beside each micro-batch.

    A batch can grow only by resizing, in either search. No step of the main loop gets more than `max_batch_size`
    samples. A size that the run must take over from its checkpoint is first put into `sizer.loader_sizes`.
    """
    sizer.loader_sizes.update(sizes_from_checkpoint(sizer))
    roles = list(sizer.loader_sizes)
    if sizer.evaluate_unchanged().failed and not sizer.workload.job.validation_batches:
        # The main loop cannot be traced. This search tries no size, and only says whether the static terms fit.
        return SizeSearch(sizer, resized_roles=(), grow=False, max_batch_size=max_batch_size).run()
    if sizer.resume is not None:
        grow = False

    uncuttable_roles = [role for role in roles if not sizer.can_cut(role)]
    by_cutting = SizeSearch(sizer, resized_roles=uncuttable_roles, grow=grow, max_batch_size=max_batch_size).run()
    has_resized_all = uncuttable_roles == roles
    if has_resized_all or not _resizing_may_help(sizer, by_cutting):
        return by_cutting

    by_resizing = SizeSearch(sizer, resized_roles=roles, grow=grow, max_batch_size=max_batch_size).run()
    if by_resizing.obstacle is None:
        return by_resizing
    if by_resizing.choices == sizer.loader_sizes:
        # Neither search has found a size. That no size fits is then the more important finding.
        return by_cutting if by_cutting.is_hopeless else by_resizing
    # There is a size that only the user can set, who is told why both ways have failed.
    why_not_cut = by_cutting.obstacle or "the whole batch would not fit beside a micro-batch of it"
    return replace(by_resizing, obstacle=f"{by_resizing.obstacle}, and {why_not_cut}")


def _resizing_may_help(sizer: Sizer, by_cutting: Proposal) -> bool:
    """Return whether smaller batches from the loaders might succeed where the search that cuts has not."""
    found_no_size = by_cutting.obstacle is not None and by_cutting.choices == sizer.loader_sizes
    if found_no_size and not is_out_of_time():
        return True
    smallest = by_cutting.smallest
    if smallest is None:
        return False
    # One sample might fit if the rest of its batch were not on the device.
    step_inputs = sizer.evaluate_unchanged().inputs.values()
    input_bytes = max((inputs.input_bytes for inputs in step_inputs), default=0)
    return required_at(smallest, smallest.peak_bytes - input_bytes) <= smallest.budget_bytes


def sizes_from_checkpoint(sizer: Sizer) -> Choices:
    """Return the loader sizes that a resumed run must take over from the run that wrote its checkpoint."""
    resume = sizer.resume
    if resume is None or resume.saved_choice is None:
        return {}
    saved = resume.saved_choice
    has_same_request = saved.requested == sizer.workload.batch_size
    can_resize = sizer.stage in sizer.workload.loaders
    if not (has_same_request and can_resize):
        return {}
    # Smaller batches with more gradient accumulation do what cutting does. So such a size may be chosen anew, unless a
    # loader has saved its position in it.
    if saved.factor > 1 and not resume.has_loader_position:
        return {}

    sizes: Choices = {sizer.stage: saved}
    if validation_shares_size(sizer):
        sizes[VALIDATION] = saved
    return sizes


def propose_single_samples(sizer: Sizer) -> Proposal | None:
    """Return micro-batches of one sample if at least their tensors fit, and otherwise None.

    This is the last resort when no size fits with the estimate's allowances, as for fragmentation. The allowances are
    cautious, and the run itself will show what the GPU can take.
    """
    loader_sizes = sizer.loader_sizes
    if not loader_sizes or not all(sizer.can_cut(role) for role in loader_sizes):
        return None
    choices = {role: choice.cut_into(choice.batch_size) for role, choice in loader_sizes.items()}
    evaluation = sizer.evaluate_at(choices)
    if evaluation.failed or evaluation.estimate.peak_bytes > evaluation.estimate.budget_bytes:
        return None
    return Proposal(choices)


def cuts_for(sizer: Sizer, loader_sizes: Choices, max_batch_size: int | None) -> Choices:
    """Return these loader sizes with the micro-batches that this rank needs, or with none if cutting does not help.

    The sizes have been settled, as by the ranks' vote, and so they replace `sizer.loader_sizes`.
    """
    sizer.loader_sizes = {role: loader_sizes.get(role, size) for role, size in sizer.loader_sizes.items()}
    proposal = SizeSearch(sizer, resized_roles=(), grow=False, max_batch_size=max_batch_size).run()
    if proposal.obstacle is not None:
        return sizer.loader_sizes
    for role, choice in proposal.choices.items():
        if choice.cuts and not sizer.can_cut(role):
            return sizer.loader_sizes
    return proposal.choices
