"""Coverage of the 95% intervals of free energies, rates and mechanisms, on slowly mixing series."""

import argparse
import warnings

import numpy as np

from benchmarks.reference import correlated

# Windows, samples per window, and samples per independent one.
WINDOWS = [(4, 100, 1), (5, 300, 20), (12, 300, 10), (3, 500, 60), (8, 60, 5)]
# Campaigns, paths per campaign, paths per independent one, and the fraction of the mechanism.
MECHANISMS = [
    (1, 300, 4, 0.5),
    (1, 600, 60, 0.5),
    (3, 200, 40, 0.3),
    (6, 56, 66, 0.9),
    (2, 400, 20, 0.08),
]


def report_coverage(check, cases, labels, repeats, seed):
    print(f"{'case':<24}", *(f"{label:>16}" for label in labels))
    results = []
    for index, case in enumerate(cases):
        rng = np.random.default_rng([seed, index])
        results.append(np.mean([check(rng, *case) for _ in range(repeats)], axis=0))
        print(f"{case!s:<24}", *(f"{value:16.1%}" for value in results[-1]))
    print(f"{'all':<24}", *(f"{value:16.1%}" for value in np.mean(results, axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore")
    check = correlated.check_free_energy_intervals
    report_coverage(check, WINDOWS, ["free energy", "slower CV's mean"], **options)
    report_coverage(
        correlated.check_rate_intervals, WINDOWS, ["TST bound", "transmission"], **options
    )
    check = correlated.check_mechanism_intervals
    report_coverage(check, MECHANISMS, ["fraction", "mechanism's mean"], **options)


if __name__ == "__main__":
    main()
