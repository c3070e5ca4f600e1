"""Profiles against quadrature and rates against brute force, on a tilted double well in OpenMM."""

import numpy as np

import ops_committor_xai as ocx
from benchmarks.reference import tilted


def main():
    samples = tilted.sample_windows(np.linspace(-0.15, 0.15, 13), 10_000)
    equilibrium = ocx.reweight(samples, progress=False)
    u, x, y = (tilted.Projection(*cv) for cv in (("u", tilted.U), ("x", tilted.X), ("y", tilted.Y)))

    edges = np.linspace(-0.12, 0.12, 25)
    profile, exact = (
        ocx.free_energy(equilibrium, x, bins=edges),
        tilted.compute_exact_free_energy(edges),
    )
    deviation = profile.values - (exact - exact[profile.values.argmin()])
    print(
        f"F(x): {np.sqrt(np.mean(deviation**2)):.3f} kJ/mol from quadrature, with error bars of "
        f"{np.sqrt(np.mean(profile.errors**2)):.3f}"
    )

    engine = tilted.build_engine()
    collector = ocx.CommittorCollector(engine, tilted.build_states(), seed=0, progress=False)
    starts = samples.starting_frames("u", -tilted.EDGE, tilted.EDGE, 20_000)
    shots = collector.run(starts, 2, pairs=True)
    training = collector.run(samples.starting_frames("u", -0.05, 0.05, 500), 2)
    model = ocx.CommittorTrainer([x, y], progress=False).fit(training)
    for cv, width in ((u, 0.02), (x, 0.02), (model, 0.6)):
        rate = ocx.tst_rate(equilibrium, cv, 0.0, engine, width=width, shots=shots, progress=False)
        row = rate.to_frame().loc["upward"]
        print(
            f"{rate.name}: bound {rate.upward:.4f}, transmission {rate.transmission:.2f}, "
            f"rate {row['rate']:.4f} ± {row['rate_error']:.4f}"
        )
    print("brute force: {:.4f} ± {:.4f}".format(*tilted.compute_brute_force_rate(1000, 8000)))


if __name__ == "__main__":
    main()
