"""How the extrapolated largest sample compares with the true one: python -m tests.benchmarks.tails"""

import numpy as np

from lightning_memsize.inputs.data.tails import largest_to_expect
from tests.benchmarks.accuracy import table

SAMPLES = 100_000
DATASETS = 200
LENGTHS = {
    "log-normal": lambda generator: generator.lognormal(5, 0.6, SAMPLES),
    "gamma": lambda generator: generator.gamma(3, 60, SAMPLES),
    "normal": lambda generator: generator.normal(300, 50, SAMPLES),
    "uniform": lambda generator: generator.uniform(10, 500, SAMPLES),
    "log-normal, truncated": lambda generator: generator.lognormal(5, 0.6, SAMPLES).clip(max=512),
    "Pareto, index 3": lambda generator: 100 * (1 + generator.pareto(3, SAMPLES)),
}


def ratios(name, read, datasets=DATASETS, **chance):
    """The extrapolated largest length over the true one, for each of so many datasets."""
    generator = np.random.default_rng(0)
    all_lengths = (LENGTHS[name](generator).clip(min=1).astype(int) for _ in range(datasets))
    return np.array(
        [largest_to_expect(lengths[:read].tolist(), SAMPLES, **chance) / lengths.max() for lengths in all_lengths]
    )


def main():
    rows = []
    for name in LENGTHS:
        for read in (256, 4096):
            found = ratios(name, read, chance=0.5)
            figures = [f"{figure:.2f}" for figure in (found.min(), np.median(found), found.max())]
            rows.append([name, f"{read:,}", *figures, f"{(ratios(name, read) < 1).mean():.0%}"])
    print(table(["lengths", "read", "planned: lowest", "median", "highest", "above the room for it"], rows))


if __name__ == "__main__":
    main()
