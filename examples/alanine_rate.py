"""From a TPS campaign of alanine dipeptide to both rates, with their intervals.

python examples/alanine_rate.py [--out DIR] [--quick]
"""

import argparse
from pathlib import Path

import numpy as np
import openpathsampling as paths

import ops_committor_xai as ocx
from ops_committor_xai.systems.system import System

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("alanine_rate"))
parser.add_argument("--quick", action="store_true", help="a short smoke test, not converged")
arguments = parser.parse_args()
n_steps, n_shots = (3, 150) if arguments.quick else (100, 20_000)
arguments.out.mkdir(parents=True, exist_ok=True)

# 1. A rate needs states that plain dynamics leaves often: small cores around the minima.
alanine = ocx.alanine_dipeptide(seed=0)
states = tuple(
    paths.PeriodicCVDefinedVolume(alanine.phi, *np.radians(bounds).tolist(), -np.pi, np.pi).named(
        name
    )
    for name, bounds in {"A": (170, -65), "B": (50, 70)}.items()
)

# 2. A campaign made with stock OPS. Yours would be on disk already.
campaign = arguments.out / "tps.nc"
if not campaign.exists():
    system = System(alanine.engine, states, alanine.snapshot, alanine.temperature)
    system.run_tps(campaign, n_steps, seed=0)

# 3. Sample with the campaign's engine and states. After a kill, the same script resumes.
setup = ocx.load_setup(campaign)
run_file = arguments.out / "alanine.rates"
sampler = ocx.RateSampler(setup.engine, setup.states, run_file, cvs=[alanine.psi], seed=0)
result = sampler.run(campaign, n_shots)
print(result)
rate = result.get_rate("A", "B")
low, high = 1000 * np.array(rate.interval)
print(f"k_AB = {1000 * rate.value:.2g} /ns, with a 95% interval from {low:.2g} to {high:.2g}")

# 4. The same paths give the free energy along the recorded CVs.
ocx.plot_convergence(ocx.compute_convergence(result)).figure.savefig(arguments.out / "rates.png")
surface = ocx.free_energy(result, "phi", "psi")
ocx.plot_surface(surface).figure.savefig(arguments.out / "free_energy.png")
