"""The cheapest set of blocks whose checkpointing keeps the allocated memory below a limit at every moment."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lightning_memsize.memory.recomputation.candidates import Candidate

# Each checkpointed block costs some time in Python, and a name in the report. It counts as this share of all FLOPs.
_COST_OF_A_BLOCK = 0.0002
# The lowest peak is found to within this share of it.
_PRECISION = 0.005


class Selection(NamedTuple):
    """A set of blocks, with what is predicted of the step when they are checkpointed."""

    blocks: tuple[str, ...]
    peak_bytes: int
    recomputed_share: float
    """The FLOPs that backward repeats, as a share of those of the forward pass."""


class Selector:
    """Predicts the peak with any set of candidates checkpointed, by adding up their shifts, and searches among sets.

    This is a covering problem with one constraint for each moment of the step, but few moments ever decide. So the
    search solves it for the moments that it knows, looks for the highest moment of the result, and adds that one if it
    is over the limit. For example, checkpointing the last block lowers the peak at the loss, and the next round finds
    that the peak has only moved to that block's recomputation.

    For given moments, `_Cover` is greedy, by bytes over the limit that go for each FLOP. It then tries to do without
    each block that it has chosen.
    """

    def __init__(self, levels: np.ndarray, candidates: Sequence[Candidate], forward_flops: int) -> None:
        self._levels = levels
        self._names = [candidate.name for candidate in candidates]
        self._shares = np.array([candidate.flops / max(forward_flops, 1) for candidate in candidates])
        self._is_allowed = np.ones(len(candidates), dtype=bool)
        self._overlaps = _overlaps_of(candidates)
        rows = [(index, *shift) for index, candidate in enumerate(candidates) for shift in candidate.shifts]
        self._owners, self._starts, self._ends, self._sizes = np.array(rows, dtype=np.int64).reshape(-1, 4).T
        self._moments = [int(levels.argmax())]
        self._lowest: Selection | None = None

    @property
    def names(self) -> list[str]:
        """The blocks that may be chosen."""
        return [name for name, is_allowed in zip(self._names, self._is_allowed, strict=True) if is_allowed]

    def forbid(self, names: Collection[str]) -> None:
        """Choose none of these blocks from now on."""
        self._is_allowed &= np.array([name not in names for name in self._names], dtype=bool)
        self._lowest = None

    def selection_of(self, names: Collection[str]) -> Selection:
        """Return the prediction for these blocks. A name that is no candidate's is left out."""
        return self._selection(np.array([name in names for name in self._names], dtype=bool) & self._is_allowed)

    def cheapest_within(self, limit_bytes: float, *, is_thorough: bool = True) -> Selection | None:
        """Return the cheapest set that is found to keep the peak within the limit, or None if none is."""
        while True:
            shifts = np.stack([self._shifts_at(moment) for moment in self._moments], axis=1)
            excess = self._levels[self._moments] - limit_bytes
            cover = _Cover(shifts, excess, self._shares + _COST_OF_A_BLOCK, self._overlaps, self._is_allowed)
            chosen = cover.solve(is_thorough=is_thorough)
            if chosen is None:
                return None
            levels = self._levels_with(chosen)
            highest = int(levels.argmax())
            if levels[highest] <= limit_bytes or highest in self._moments:
                return self._selection(chosen)
            self._moments.append(highest)

    def lowest(self) -> Selection:
        """Return the cheapest set among those that lower the peak most."""
        if self._lowest is None:
            best = self.selection_of(())
            unreached_bytes = 0.0
            while best.peak_bytes - unreached_bytes > _PRECISION * best.peak_bytes:
                limit_bytes = (best.peak_bytes + unreached_bytes) / 2
                found = self.cheapest_within(limit_bytes, is_thorough=False)
                if found is None or found.peak_bytes >= best.peak_bytes:
                    unreached_bytes = limit_bytes
                else:
                    best = found
            self._lowest = self.cheapest_within(best.peak_bytes) or best
        return self._lowest

    def _shifts_at(self, moment: int) -> np.ndarray:
        applies = (self._starts <= moment) & (moment < self._ends)
        return np.bincount(self._owners[applies], self._sizes[applies], minlength=len(self._names)).astype(float)

    def _levels_with(self, chosen: np.ndarray) -> np.ndarray:
        applies = chosen[self._owners] & (self._starts < self._ends)
        steps = np.zeros(len(self._levels) + 1, dtype=np.int64)
        np.add.at(steps, self._starts[applies], self._sizes[applies])
        np.add.at(steps, self._ends[applies], -self._sizes[applies])
        return self._levels + steps.cumsum()[:-1]

    def _selection(self, chosen: np.ndarray) -> Selection:
        names = tuple(self._names[index] for index in np.flatnonzero(chosen))
        return Selection(names, int(self._levels_with(chosen).max()), float(self._shares[chosen].sum()))


def _overlaps_of(candidates: Sequence[Candidate]) -> np.ndarray:
    """Return for each pair of candidates whether they ever run at the same time. Each overlaps itself."""
    rows = [(index, *ticks) for index, candidate in enumerate(candidates) for ticks in candidate.ticks]
    owners, starts, ends = np.array(rows, dtype=np.int64).reshape(-1, 3).T
    overlaps = np.zeros((len(candidates), len(candidates)), dtype=bool)
    for owner, start, end in rows:
        overlaps[owner, owners[(starts <= end) & (start <= ends)]] = True
    return overlaps


class _Cover:
    """Chooses candidates whose shifts take away the excess at each of a few moments, at a low cost.

    `shifts` has a row for each candidate and a column for each moment. A set of candidates is an array of truth values.
    Choosing a candidate takes those out of the set that it overlaps, as a whole block takes the place of its parts.
    """

    def __init__(
        self, shifts: np.ndarray, excess: np.ndarray, costs: np.ndarray, overlaps: np.ndarray, is_allowed: np.ndarray
    ) -> None:
        self._shifts = shifts
        self._excess = excess
        self._costs = costs
        self._overlaps = overlaps
        self._is_allowed = is_allowed

    def solve(self, *, is_thorough: bool) -> np.ndarray | None:
        """Return a set that leaves no excess, or None if none is found."""
        # Near the lowest peak, cheap parts can stand in the way of the larger blocks that are needed.
        for by_cost in (True, False):
            if (chosen := self._first_cover(by_cost=by_cost)) is not None:
                return self._improved(chosen) if is_thorough else chosen
        return None

    def _first_cover(self, *, by_cost: bool) -> np.ndarray | None:
        """Choose greedily, and start again without any block that stands in the way of its own parts.

        A large block is no help while it is being recomputed itself. Its parts would be, but not one at a time.
        """
        nothing = np.zeros(len(self._costs), dtype=bool)
        is_allowed = self._is_allowed.copy()
        while True:
            chosen = self._completed(nothing, is_allowed, by_cost=by_cost)
            excess = self._excess_with(chosen)
            if excess.max() <= 0:
                return chosen
            helps = is_allowed & (self._shifts[:, excess.argmax()] < 0)
            is_in_the_way = chosen & ~helps & self._overlaps[:, helps].any(axis=1)
            if not is_in_the_way.any():
                return None
            is_allowed &= ~is_in_the_way

    def _improved(self, best: np.ndarray) -> np.ndarray:
        """Try to do without each candidate of a set in turn, the dearest first."""
        for index in sorted(np.flatnonzero(best), key=lambda index: -self._costs[index]):
            if not best[index]:
                continue
            start, is_allowed = best.copy(), self._is_allowed.copy()
            start[index] = is_allowed[index] = False
            other = self._completed(start, is_allowed, by_cost=True)
            if self._excess_with(other).max() <= 0 and self._cost_of(other) < self._cost_of(best):
                best = other
        return best

    def _excess_with(self, chosen: np.ndarray) -> np.ndarray:
        return self._excess + self._shifts[chosen].sum(axis=0)

    def _cost_of(self, chosen: np.ndarray) -> float:
        return float(self._costs[chosen].sum())

    def _completed(self, start: np.ndarray, is_allowed: np.ndarray, *, by_cost: bool) -> np.ndarray:
        """Add candidates to a set, and return the cheapest with no excess that was met, or else the last that was.

        Each round takes the best value for its cost, or without `by_cost` the largest gain. Such a greedy choice wastes
        most at its end, so each round also looks at the cheapest candidate that would be enough by itself.
        """
        chosen = start.copy()
        excess = self._excess_with(chosen)
        # What each candidate adds, less what those take with them that it would displace.
        net_shifts = self._shifts - self._overlaps[:, chosen] @ self._shifts[chosen]
        net_costs = self._costs - self._overlaps[:, chosen] @ self._costs[chosen]
        finishes = []
        while (remaining := excess.clip(min=0).sum()) > 0:
            remaining_after = (excess + net_shifts).clip(min=0).sum(axis=1)
            helps = is_allowed & (remaining_after < remaining)
            if (is_enough := helps & (remaining_after == 0)).any():
                finishes.append(self._with(chosen, int(np.where(is_enough, net_costs, np.inf).argmin())))
            helps &= ~is_enough
            if not helps.any():
                break
            values = remaining - remaining_after
            if by_cost:
                values = values / net_costs.clip(min=_COST_OF_A_BLOCK)
            index = int(np.where(helps, values, -np.inf).argmax())
            following = self._with(chosen, index)
            if finishes and self._cost_of(following) >= min(map(self._cost_of, finishes)):
                break
            for changed in np.flatnonzero(following != chosen):
                sign = 1 if following[changed] else -1
                excess = excess + sign * self._shifts[changed]
                net_shifts[self._overlaps[changed]] -= sign * self._shifts[changed]
                net_costs[self._overlaps[changed]] -= sign * self._costs[changed]
            chosen = following
        else:
            finishes.append(chosen)
        return min(map(self._pruned, finishes), key=self._cost_of, default=chosen)

    def _with(self, chosen: np.ndarray, index: int) -> np.ndarray:
        following = chosen & ~self._overlaps[index]
        following[index] = True
        return following

    def _pruned(self, chosen: np.ndarray) -> np.ndarray:
        """Return the set without the candidates that it can do without, of which the dearest go first."""
        chosen = chosen.copy()
        excess = self._excess_with(chosen)
        while (is_needless := chosen & (excess - self._shifts <= 0).all(axis=1)).any():
            index = int(np.where(is_needless, self._costs, -np.inf).argmax())
            chosen[index] = False
            excess = excess - self._shifts[index]
        return chosen
