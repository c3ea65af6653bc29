"""This module finds out whether the results of micro-batches add up to those of the whole batch, and how.

It probes the step twice. The first probe is at the requested batch size, and collects every number that the step uses
in a shape or as a factor. The second is at a multiple of a prime that divides none of those numbers. In that probe, a
dimension holds the samples exactly if the prime divides it, so each value can be followed back to the samples.
Comparing the two probes also shows which Python numbers follow the batch.

For example, take this step, with 32 samples of 22 features and an output of 4:

    errors = (self.layer(inputs) - targets).square()
    self.log("total", errors.sum())
    self.log("samples", len(inputs))
    self.log("rate", 0.1)
    self.log("worst", errors.max())
    return errors.mean()

The first probe sees 22, which rules out the prime 11. So the second probe has 13 samples, and shows:

    value    what the probes saw                               how micro-batches are joined
    loss     a total that does not grow with the batch         "mean"
    total    a total that grows with the batch                 "sum"
    samples  a number that is 32 and then 13                   "sum"
    rate     a number that is the same both times              "same"
    worst    the samples reduced, but not by adding            no rule, so the live run has to guess

Had the step returned `errors.max()`, the result would have a caveat that names that line, for the user to be warned.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from lightning_memsize._compat.autograd_graph import has_gradient_hooks
from lightning_memsize._compat.callbacks import has_hooks, taking_memory
from lightning_memsize._compat.torch_tensors import is_batch_norm
from lightning_memsize.plan.search.probe import MEAN_TERMS, SUM_TERMS, ProbeResult, StepValue, probe
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.additivity import Additivity, Caveat, JoinRule, Tokens, ValueKey
from lightning_memsize.records.job import Job
from lightning_memsize.records.roles import batch_hooks_of
from lightning_memsize.records.trace import STEPS
from lightning_memsize.rehearsal.tracing.dependence import Flow
from lightning_memsize.rehearsal.tracing.source_lines import definition_line
from lightning_memsize.report.micro_batches import value_name

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
# Each attempt takes the next usable prime, times the next of these numbers. Some steps need an even batch.
_PRIME_MULTIPLES = (1, 4, 8)


class _Probes(NamedTuple):
    """The results of the two probes of one step."""

    plain: ProbeResult
    """The result at the requested batch size."""
    prime: ProbeResult
    """The result at a multiple of a prime."""


def additivity_of(workload: Workload) -> Additivity:
    """Return how the micro-batches of the workload's main loop add up. A step that cannot be probed gets a caveat."""
    job = workload.job
    additivity = Additivity()
    if _trains_batch_norm(job):
        additivity = _with_caveat(additivity, Caveat("batch_norm"))

    unchecked = _with_caveat(additivity, Caveat("unchecked"))
    if not workload.batch_size:
        return unchecked
    plain = probe(workload, workload.batch_size, None)
    if plain is None:
        return unchecked
    additivity = replace(additivity, reads_gradients=plain.reads_gradients)
    unchecked = replace(unchecked, reads_gradients=plain.reads_gradients)
    prime = _probe_at_a_prime(workload, plain.numbers)
    if prime is None:
        return replace(unchecked, writes_batch=plain.writes_batch, written=frozenset(plain.written))

    probes = _Probes(plain, prime)
    additivity = replace(
        additivity,
        tokens=_way_to_count_tokens(probes),
        written=frozenset(prime.written),
        writes_batch=prime.writes_batch,
        may_be_cut=prime.may_be_cut,
    )
    if job.stage == "fit":
        additivity = _with_loss_rule(additivity, probes, job)
    additivity = _with_value_rules(additivity, probes)
    additivity = replace(additivity, lesser_caveats=_lesser_caveats(additivity, plain, job))
    return _with_state_changes(additivity, prime, job)


def _lesser_caveats(additivity: Additivity, result: ProbeResult, job: Job) -> tuple[Caveat, ...]:
    """Return the ways in which micro-batches differ although their gradients are right, or that show only live."""
    caveats = [Caveat("per_call", subject=name) for name in sorted(result.changed_attributes)]
    if result.draws:
        caveats.append(Caveat("random"))

    callbacks = taking_memory(job.loop.callbacks) if job.loop is not None else []
    _, end_hook = batch_hooks_of(job.stage)
    are_outputs_read = job.stage == "predict" or has_hooks(job.module, callbacks, end_hook)
    for key in result.values:
        if key not in additivity.rules and (key[0] == "log" or are_outputs_read):
            caveats.append(Caveat("value", subject=value_name(key, STEPS[job.stage])))
    if job.stage == "fit" and any(map(has_gradient_hooks, job.module.parameters())):
        caveats.append(Caveat("gradient_hooks"))
    return tuple(caveats)


def _trains_batch_norm(job: Job) -> bool:
    return job.stage == "fit" and any(is_batch_norm(module) and module.training for module in job.module.modules())


def _with_caveat(additivity: Additivity, caveat: Caveat) -> Additivity:
    return replace(additivity, caveats=(*additivity.caveats, caveat))


def _probe_at_a_prime(workload: Workload, step_numbers: set[int]) -> ProbeResult | None:
    """Probe with a prime that divides none of the step's numbers. Return None if no attempt gives a clear result."""
    assert workload.main is not None and workload.batch_size is not None
    nonzero_numbers = step_numbers - {0}
    usable_primes = [prime for prime in _PRIMES if all(number % prime != 0 for number in nonzero_numbers)]
    # Loaders of different sizes keep their proportions, and each must get a multiple of the prime.
    loader_sizes = [profile.size for profile in workload.main.profiles if profile.size]
    smallest_batch_size = workload.batch_size // math.gcd(*loader_sizes)

    for prime, multiple in zip(usable_primes, _PRIME_MULTIPLES, strict=False):
        result = probe(workload, prime * multiple * smallest_batch_size, prime)
        if result is not None and not result.is_ambiguous:
            return result
    return None


# Tokens.


def _way_to_count_tokens(probes: _Probes) -> Tokens | None:
    """Return a way of counting that is right at both sizes, and not merely because nothing was padded."""
    plain_counters = probes.plain.token_counters
    for tokens, left_tokens_out in probes.prime.token_counters.items():
        if tokens in plain_counters and (left_tokens_out or plain_counters[tokens]):
            return tokens
    return None


def _has_unseen_padding(probes: _Probes) -> bool:
    """Return whether only the plain batch held padding, so that a mean over tokens looks like one over samples."""
    return bool(probes.plain.counts) and not probes.prime.counts


def _is_mean_over_tokens(flow: Flow) -> bool:
    """Return whether every term of a flow is a sum that is divided by a count from the batch."""
    return all(term.power == 1 and term.per_token is not None for term in flow.terms)


# The loss.


def _with_loss_rule(additivity: Additivity, probes: _Probes, job: Job) -> Additivity:
    """Add how the micro-batches' losses are weighed. If no rule is exact, "mean" stays and a caveat is added."""
    loss = probes.prime.loss
    step_line = definition_line(job.module.training_step)
    if loss.kind in ("mixed", "part"):
        return _with_caveat(additivity, loss.caveat or Caveat("selection", step_line))

    if loss.terms == MEAN_TERMS:
        if _has_unseen_padding(probes):
            return _with_caveat(additivity, Caveat("tokens", step_line))
        return additivity

    if loss.terms == SUM_TERMS:
        if probes.plain.factors != probes.prime.factors:
            # The sum is scaled by a Python number that follows the batch, such as its count of tokens.
            return _with_caveat(additivity, Caveat("tokens", step_line))
        return replace(additivity, loss="sum")

    division_lines = [term.per_token for term in loss.terms if term.per_token is not None]
    if not division_lines:
        return _with_caveat(additivity, Caveat("not_mean", step_line))
    caveat = Caveat("tokens", division_lines[0] or step_line)
    if additivity.tokens is not None and _is_mean_over_tokens(loss):
        # Only a batch that is cut inside the step is at hand as a whole, to have its tokens counted.
        return replace(additivity, loss="tokens", resize_caveats=(caveat,))
    return _with_caveat(additivity, caveat)


# The values that the step logs or returns.


def _with_value_rules(additivity: Additivity, probes: _Probes) -> Additivity:
    """Add the rule of each value that has one, and a caveat for each value whose rows depend on other samples."""
    rules: dict[ValueKey, JoinRule] = {}
    caveats = list(additivity.caveats)
    for key, values in probes.prime.values.items():
        rule = _rule_for_key(key, probes, additivity.tokens)
        if rule is not None:
            rules[key] = rule
        for value in values:
            caveats += _caveats_on_rows(value)
    return replace(additivity, rules=rules, caveats=tuple(dict.fromkeys(caveats)))


def _rule_for_key(key: ValueKey, probes: _Probes, tokens: Tokens | None) -> JoinRule | None:
    """Return the rule on which all calls of the step agree for one value, unless the plain probe contradicts it."""
    values = probes.prime.values[key]
    plain_values = probes.plain.values.get(key, [])
    is_constant = [value.number for value in values] == [value.number for value in plain_values]
    batch_size = probes.prime.batch_size
    rule = _agreed_rule({_rule_for_value(value, tokens, batch_size, is_constant=is_constant) for value in values})

    # In both of these cases, the value may really be a mean over tokens.
    if rule == "mean" and _has_unseen_padding(probes):
        return None
    if rule == "sum" and _divides_by_a_count(probes):
        return None
    return rule


def _rule_for_value(value: StepValue, tokens: Tokens | None, batch_size: int, *, is_constant: bool) -> JoinRule | None:
    """Return the rule for a value from one call. `is_constant` says that both probes saw the same plain numbers."""
    if value.has_rows:
        return "rows"
    if value.flows:
        return _agreed_rule({_rule_for_flow(flow, tokens) for flow in value.flows})
    if is_constant:
        return "same"
    counts_samples = value.number is not None and value.number != 0 and value.number % batch_size == 0
    return "sum" if counts_samples else None


def _rule_for_flow(flow: Flow, tokens: Tokens | None) -> JoinRule | None:
    if flow.kind == "constant":
        return "same"
    if flow.kind != "total":
        return None
    if flow.terms == MEAN_TERMS:
        return "mean"
    if flow.terms == SUM_TERMS:
        return "sum"
    if tokens is not None and _is_mean_over_tokens(flow):
        return "tokens"
    return None


def _agreed_rule(rules: set[JoinRule | None]) -> JoinRule | None:
    """Return the only rule in a set, or None if there are several."""
    if len(rules) != 1:
        return None
    return next(iter(rules))


def _divides_by_a_count(probes: _Probes) -> bool:
    """Return whether a total is scaled by a Python number that follows the data, as a count of tokens does.

    Such a factor differs between the probes, and neither it nor its reciprocal is a multiple of the batch size.
    """
    common_factors = probes.plain.factors & probes.prime.factors
    for result in probes:
        for factor in result.factors - common_factors:
            if not (_is_multiple(factor, result.batch_size) or _is_multiple(1 / factor, result.batch_size)):
                return True
    return False


def _is_multiple(number: float, size: int) -> bool:
    """Return whether a number is a positive multiple of the size, up to rounding."""
    quotient = number / size
    return round(quotient) >= 1 and math.isclose(quotient, round(quotient))


def _caveats_on_rows(value: StepValue) -> list[Caveat]:
    """Return the caveats of a value with rows for each sample, if those rows come from comparing samples."""
    if not value.has_rows:
        return []
    caveats = [flow.caveat for flow in value.flows if flow.kind == "mixed"]
    return [caveat for caveat in caveats if caveat is not None and caveat.kind == "compares"]


# The module's tensors.


def _with_state_changes(additivity: Additivity, result: ProbeResult, job: Job) -> Additivity:
    """Add a caveat for each tensor that the step changes, since micro-batches would change it several times.

    Some of those tensors can be put back before each micro-batch. Their caveats hold only for a resized loader.
    """
    kept = set()
    caveats = list(additivity.caveats)
    resize_caveats = list(additivity.resize_caveats)
    for name, change in result.state_changes.items():
        caveat = Caveat("state", change.line, name)
        # Putting back a change that only some calls make could lose it.
        is_in_every_call = change.calls == result.calls
        if change.is_batch_independent and is_in_every_call and job.parallelism.keeps_weights_whole:
            kept.add(name)
            resize_caveats.append(caveat)
        else:
            caveats.append(caveat)
    return replace(additivity, kept=frozenset(kept), caveats=tuple(caveats), resize_caveats=tuple(resize_caveats))
