"""Do the results of micro-batches add up to those of the whole batch? Two probes tell, one at a prime batch size."""

import math
from dataclasses import replace

from lightning_memsize._compat.torch_tensors import is_batch_norm
from lightning_memsize.plan.search.probe import Probe, Seen, probe
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.additivity import Additivity, Caveat, JoinRule, Tokens, ValueKey
from lightning_memsize.records.job import Job
from lightning_memsize.rehearsal.tracing.dependence import Flow, Term
from lightning_memsize.rehearsal.tracing.source_lines import definition_line

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71)
# The sizes to try, in multiples of a prime. Some steps need an even batch.
_MULTIPLES = (1, 4, 8)


def additivity_of(workload: Workload) -> Additivity:
    """Return that of the workload's main loop."""
    job = workload.job
    known = Additivity(caveats=tuple(_batch_norm(job)))
    unchecked = replace(known, caveats=(*known.caveats, Caveat("unchecked")))
    if not (workload.main and workload.batch_size):
        return unchecked
    plain = probe(workload, workload.batch_size, None)
    if plain is None:
        return unchecked
    primes = (prime for prime in _PRIMES if all(number % prime for number in plain.numbers if number))
    # Loaders of different sizes keep their proportions, and each must get a multiple of the prime.
    unit = workload.batch_size // math.gcd(*(profile.size or 0 for profile in workload.main.profiles))
    probes = (probe(workload, prime * times * unit, prime) for prime, times in zip(primes, _MULTIPLES, strict=False))
    prime = next((each for each in probes if each and not each.is_ambiguous), None)
    if prime is None:
        return replace(unchecked, writes_batch=plain.writes_batch, written=frozenset(plain.written))
    known = replace(
        known,
        tokens=_tokens(plain, prime),
        written=frozenset(prime.written),
        writes_batch=prime.writes_batch,
        may_be_cut=prime.may_be_cut,
    )
    known = _with_loss(known, plain, prime, job) if job.stage == "fit" else known
    return _with_state(_with_values(known, plain, prime), prime, job)


def _tokens(plain: Probe, prime: Probe) -> Tokens | None:
    """Return a way of counting that is right at both sizes, and not merely because nothing was padded."""
    both = (each for each in prime.counters if each in plain.counters)
    return next((each for each in both if prime.counters[each] or plain.counters[each]), None)


def _has_unseen_padding(plain: Probe, prime: Probe) -> bool:
    """Return whether only the plain batch held any, so that a mean over tokens looks like one over samples."""
    return bool(plain.counts and not prime.counts)


def _is_per_token(flow: Flow) -> bool:
    return all(term.power == 1 and term.per_token is not None for term in flow.terms)


def _with_loss(known: Additivity, plain: Probe, prime: Probe, job: Job) -> Additivity:
    loss = prime.loss
    step = definition_line(job.module.training_step)
    per_token = next((term.per_token for term in loss.terms if term.per_token is not None), None)
    if loss.kind in ("mixed", "part"):
        caveat = loss.caveat or Caveat("selection", step)
    elif loss.terms == {Term()}:
        if not _has_unseen_padding(plain, prime):
            return known
        caveat = Caveat("tokens", step)
    elif loss.terms == {Term(1)}:
        if plain.factors == prime.factors:
            return replace(known, loss="sum")
        caveat = Caveat("tokens", step)
    elif per_token is not None:
        caveat = Caveat("tokens", per_token or step)
        if known.tokens and _is_per_token(loss):
            return replace(known, loss="tokens", unless_cut=(caveat,))
    else:
        caveat = Caveat("not_mean", step)
    return replace(known, caveats=(*known.caveats, caveat))


def _with_values(known: Additivity, plain: Probe, prime: Probe) -> Additivity:
    """Add the rule of each value that the step logs or returns."""
    rules: dict[ValueKey, JoinRule] = {}
    caveats = list(known.caveats)
    for key, calls in prime.values.items():
        is_constant = [each.number for each in calls] == [each.number for each in plain.values.get(key, ())]
        found = {_rule(each, known.tokens, prime.size, is_constant=is_constant) for each in calls}
        rule = found.pop() if len(found) == 1 else None
        is_suspect = (rule == "mean" and _has_unseen_padding(plain, prime)) or (
            rule == "sum" and _is_divided(plain, prime)
        )
        if rule is not None and not is_suspect:
            rules[key] = rule
        caveats += [flow.caveat for each in calls if each.has_rows for flow in each.flows if _mixes_samples(flow)]  # type: ignore[misc]
    return replace(known, rules=rules, caveats=tuple(dict.fromkeys(caveats)))


def _is_divided(plain: Probe, prime: Probe) -> bool:
    """Return whether a total is divided by a Python number that follows the data, as a count of tokens does."""
    own = (
        (factor, found.size) for found in (plain, prime) for factor in found.factors - (plain.factors & prime.factors)
    )
    return not all(_is_multiple(factor, size) or _is_multiple(1 / factor, size) for factor, size in own)


def _is_multiple(number: float, size: int) -> bool:
    return round(number / size) >= 1 and math.isclose(number / size, round(number / size))


def _mixes_samples(flow: Flow) -> bool:
    return flow.kind == "mixed" and flow.caveat is not None and flow.caveat.kind == "compares"


def _rule(seen: Seen, tokens: Tokens | None, size: int, *, is_constant: bool) -> JoinRule | None:
    if seen.has_rows:
        return "rows"
    if seen.flows:
        rules = {_rule_of_flow(flow, tokens) for flow in seen.flows}
        return rules.pop() if len(rules) == 1 else None
    if is_constant:
        return "same"
    return "sum" if seen.number and seen.number % size == 0 else None


def _rule_of_flow(flow: Flow, tokens: Tokens | None) -> JoinRule | None:
    if flow.kind == "constant":
        return "same"
    if flow.kind != "total":
        return None
    if flow.terms == {Term()}:
        return "mean"
    if flow.terms == {Term(1)}:
        return "sum"
    return "tokens" if tokens and _is_per_token(flow) else None


def _with_state(known: Additivity, prime: Probe, job: Job) -> Additivity:
    kept, caveats, unless_cut = set(), list(known.caveats), list(known.unless_cut)
    for name, (line, is_steady) in prime.changes.items():
        # Putting back a change that only some calls make could lose it.
        if is_steady and job.parallelism.keeps_weights_whole and prime.times[name] == prime.calls:
            kept.add(name)
        (unless_cut if name in kept else caveats).append(Caveat("state", line, name))
    return replace(known, kept=frozenset(kept), caveats=tuple(caveats), unless_cut=tuple(unless_cut))


def _batch_norm(job: Job) -> list[Caveat]:
    is_training = job.stage == "fit" and any(is_batch_norm(part) and part.training for part in job.module.modules())
    return [Caveat("batch_norm")] if is_training else []
