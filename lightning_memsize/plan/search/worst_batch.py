"""This module settles which batch of each loader a run is planned for, where a scan alone cannot tell.

A scan knows sizes, and not what the step makes of them. So batches that rival the largest are rehearsed, and so is a
batch that was made up for the samples which were not read.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lightning_memsize.inputs.data.loader_profile import Extrapolation, LoaderProfile
from lightning_memsize.inputs.data.loaders import BatchSource
from lightning_memsize.plan.estimator import evaluate, state_bytes_in
from lightning_memsize.plan.workload import VALIDATION, Workload
from lightning_memsize.records.notes import Note, Omission
from lightning_memsize.report import messages


class _Loader:
    """One loader of a workload, whose profile can be exchanged for another."""

    def __init__(self, workload: Workload, role: str, index: int) -> None:
        self._workload = workload
        self._source = workload.batch_sources[role]
        self._index = index
        self.role = role
        self.profile = self._source.profiles[index]

    @property
    def can_be_exchanged(self) -> bool:
        """Whether a rehearsal takes this loader's batch from the job. A script with several to train on does not."""
        is_a_script = self._workload.job.script_loop is not None
        return not is_a_script or self.role == VALIDATION or len(self._source.profiles) == 1

    def peak_with(self, profile: LoaderProfile) -> int | None:
        """Return what the first steps of this loader's loop take beyond its state, or None if they cannot be traced."""
        if not self.can_be_exchanged:
            return None
        workload = self._workload
        if self._source.structure is None:
            # Loaders that take turns would hide this one's peak.
            profiles = (profile,) * len(self._source.profiles)
            source = replace(self._source, profiles=profiles)
        else:
            source = self._source_with(profile)
        workload = workload.with_source(self.role, source)
        # A script comes to its validation only by way of its training.
        is_validation_of_a_script = workload.job.script_loop is not None and self.role == VALIDATION
        if not is_validation_of_a_script:
            workload = workload.loop_alone(self.role).with_options(first_steps_only=True)
        evaluation = evaluate(workload.job, replace(workload.options, follows_compile="never"))
        estimate = evaluation.estimate
        peak_bytes = estimate.phases.get(VALIDATION) if is_validation_of_a_script else estimate.peak_bytes
        if evaluation.failed or peak_bytes is None:
            return None
        return max(peak_bytes - state_bytes_in(estimate.breakdown), 0)

    def peak_at(self, extrapolation: Extrapolation) -> int | None:
        """Return the `peak_with` an extrapolated batch, or None if there is no such batch."""
        if extrapolation.worst is None:
            return None
        return self.peak_with(self.profile.extrapolated(extrapolation))

    def workload_with(self, profile: LoaderProfile, *notes: Note) -> Workload:
        """Return the workload with this profile for the loader, and with these notes."""
        workload = self._workload.with_source(self.role, self._source_with(profile))
        return workload.replace(notes=(*workload.job.notes, *notes))

    def _source_with(self, profile: LoaderProfile) -> BatchSource:
        profiles = list(self._source.profiles)
        profiles[self._index] = profile
        return replace(self._source, profiles=tuple(profiles))


def with_rivals_ranked(workload: Workload) -> Workload:
    """Return the workload in which each loader's worst batch is the one with the highest peak of those read."""
    return _for_each_loader(workload, _ranked, applies=lambda profile: bool(profile.rivals))


def with_tails(workload: Workload, *, is_cautious: bool = False) -> Workload:
    """Return the workload with the worst batches that its unread samples are likely to make, and a note on each.

    The note keeps the verdict from "fits" unless there is room for the most that they may make. If `is_cautious`, the
    batches themselves are that large.
    """
    return _for_each_loader(
        workload, partial(_extrapolated, is_cautious=is_cautious), applies=lambda profile: profile.tail is not None
    )


def _for_each_loader(
    workload: Workload, change: Callable[[_Loader], Workload], applies: Callable[[LoaderProfile], bool]
) -> Workload:
    for role, source in workload.batch_sources.items():
        for index, profile in enumerate(source.profiles):
            if applies(profile):
                workload = change(_Loader(workload, role, index))
    return workload


def _ranked(loader: _Loader) -> Workload:
    profile = loader.profile
    candidates = [replace(profile, worst=batch, rivals=()) for batch in (profile.worst, *profile.rivals)]
    if not loader.can_be_exchanged:
        return loader.workload_with(candidates[0], Omission("rivals_unranked"))
    peaks = []
    for candidate in candidates:
        peak_bytes = loader.peak_with(candidate)
        if peak_bytes is None:
            # The estimate of the batch that fails says why.
            return loader.workload_with(candidate)
        peaks.append(peak_bytes)
    winner = peaks.index(max(peaks))
    return loader.workload_with(replace(candidates[winner], rival_peak_bytes=peaks[winner] if winner else 0))


def _extrapolated(loader: _Loader, *, is_cautious: bool) -> Workload:
    profile = loader.profile
    assert profile.tail is not None
    at_most = profile.tail.at_most
    planned = at_most if is_cautious else profile.tail.likely
    planned_bytes = loader.peak_at(planned)
    most_bytes = None
    if planned_bytes is None or planned_bytes < profile.rival_peak_bytes:
        # The model may well take no longer samples, or a rival needs more. The plan is then for those that were read.
        planned = Extrapolation(1, profile.worst)
    else:
        most_bytes = planned_bytes if is_cautious else loader.peak_at(at_most)

    if planned_bytes and most_bytes:
        # The rival may have a longer one of its own kind, and attention grows with the square of a length.
        most_bytes = max(most_bytes, round(profile.rival_peak_bytes * at_most.growth**2))
        risk_share = most_bytes / planned_bytes - 1
    else:
        risk_share = (at_most.growth / planned.growth) ** 2 - 1
    note = Omission(
        "tail",
        messages.unread_samples(loader.role, profile.seen, profile.samples, planned.growth),
        f"{at_most.growth:.2f}",
        risk_share=risk_share,
        in_validation=loader.role == VALIDATION,
    )
    return loader.workload_with(profile.extrapolated(planned), note)
