"""Learn the solvent coordinate q of NaCl, bias along it, and compare it with the ion distance r.

    python examples/nacl_biasing.py [--quick] [--out DIR]

The shots to learn from are those of the bundled study. The same command resumes after a kill.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import openmm
import pandas as pd

import ops_committor_xai as ocx

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="a smoke test on the barrier alone")
parser.add_argument("--out", type=Path, default=Path("nacl_biasing"))
arguments = parser.parse_args()
output_directory, quick = arguments.out, arguments.quick
output_directory.mkdir(parents=True, exist_ok=True)
system = ocx.nacl_in_water(seed=0)

# The committor, from 1,296 symmetry functions of the ions' environment. Windows resume only with
# the model that began them, so it is saved.
model_path = output_directory / "model.ocx"
if not model_path.exists():
    trainer = ocx.CommittorTrainer(preset="linear") if quick else ocx.CommittorTrainer()
    trainer.fit(ocx.load_study("nacl").shots, validate=not quick).save(model_path)
model = ocx.load_model(model_path)

# A wall keeps the ions within 0.6 nm, so that the separated state has a finite volume.
wall = openmm.CustomBondForce("5000 * max(0, r - 0.6)^2")
wall.addBond(0, 1)
wall.setUsesPeriodicBoundaryConditions(True)

if quick:
    starts, n_starts, steps_per_sample = system.snapshot, 3, 5
    options = {"n_samples": 20, "n_windows": 3, "max_windows": 5, "equilibration": 0.3}
else:
    starts, n_starts, steps_per_sample = [system.initial_path(seed) for seed in range(5)], 300, 50
    options = {"n_samples": 300, "n_windows": 6}

# The coordinate to bias and to evaluate, the barrier's range, and the thickness of its top.
coordinates = [
    (ocx.BiasCoordinate.distance("r", 0, 1), system.r, (0.335, 0.385), 0.02),
    (ocx.BiasCoordinate("q", model), model, (-0.6, 0.6), 0.5),
]
figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
results = {}
for (bias, cv, barrier, width), ax in zip(coordinates, axes, strict=True):
    sampler = ocx.UmbrellaSampler(
        system.engine,
        bias,
        output_directory / f"{bias.name}.umbrella",
        restraints=[wall],
        steps_per_sample=steps_per_sample,
        seed=0,
    )
    samples = sampler.run_adaptive(starts, span=barrier if quick else None, **options)
    equilibrium = ocx.reweight(samples)
    profile = ocx.free_energy(equilibrium, bins=6 if quick else 30)
    profile.to_frame().to_csv(output_directory / f"profile_{bias.name}.csv", index=False)

    # Shots from the top of the barrier give the fraction of its flux that is reactive.
    top = sum(barrier) / 2 if quick else profile.highest(*barrier)
    shots_path = output_directory / f"{bias.name}.shots"
    collector = ocx.CommittorCollector(system.engine, system.states, shots_path, seed=0)
    surface = samples.starting_frames(bias.name, top - width / 2, top + width / 2, n_starts)
    shots = collector.run(surface, 2, pairs=True)
    rate = ocx.tst_rate(equilibrium, cv, top, system.engine, width=width, shots=shots)
    ocx.plot_profile(profile, ax).set_title(f"transmission coefficient {rate.transmission:.2f}")

    results[bias.name] = {
        "windows": len(samples.windows),
        "transmission": f"{rate.transmission:.2f}",
    }
    if not quick:
        difference = equilibrium.compute_state_difference(*system.states)
        dissociation = rate.to_frame().loc["upward"]
        results[bias.name] |= {
            "F_B - F_A (kJ/mol)": f"{difference:.1f}",
            "bound (1/ps)": f"{rate.upward:.2f}",
            "rate (1/ps)": "{rate:.3f} [{rate_low:.3f}, {rate_high:.3f}]".format(**dissociation),
        }

figure.savefig(output_directory / "profiles.png", dpi=150)
table = pd.DataFrame(results)
table.to_csv(output_directory / "comparison.csv")
print(table)
