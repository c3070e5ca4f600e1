"""The paths of guided shooting against those of plain dynamics, on a toy with two channels.

python -m benchmarks.guided_unbiased [--chains N] [--steps N]
"""

import argparse

from benchmarks.reference.channels import CASES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=200)
    parser.add_argument("--steps", type=int, default=24, help="steps per chain")
    arguments = parser.parse_args()
    print("sampled / plain dynamics (difference in standard errors)")
    print("frames between the states | fraction over 5 | fraction over 10 | upper channel")
    controls = {
        f"{name}, ratio omitted": CASES[name].with_options(with_ratio=False)
        for name in ("trained", "wrong")
    }
    for name, case in (CASES | controls).items():
        results = case.compare(arguments.chains, arguments.steps, seed=1, n_walkers=15_000)
        for kind in ("active", "weighted") if name in ("trained", "walker") else ("active",):
            rows = results.loc[kind].itertuples()
            cells = [f"{row.sampled:.3f} / {row.plain:.3f} ({row.z:+.1f})" for row in rows]
            print(f"{name + ', ' + kind:<32}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
