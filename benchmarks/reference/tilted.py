"""One OpenMM particle in a double well along u = (x + y)/√2, so that x is a poor coordinate."""

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
from openpathsampling.engines import openmm as ops_openmm

import ops_committor_xai as ocx
from ops_committor_xai.cvs.base import FramesCV
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.units import BOLTZMANN

KT = 300 * BOLTZMANN
BARRIER, WELL, SPRING, MASS = 12.0, 0.1, 4000.0, 12.0
EDGE = 0.08
U, X, Y = np.array([1, 1, 0]) / 2**0.5, np.array([1.0, 0, 0]), np.array([0, 1.0, 0])


def compute_energy(x, y):
    return BARRIER * ((x + y) ** 2 / 2 / WELL**2 - 1) ** 2 + SPRING / 4 * (x - y) ** 2


def build_system(n_particles=1):
    system = openmm.System()
    force = openmm.CustomExternalForce(
        f"{BARRIER}*((x+y)^2/2/{WELL}^2 - 1)^2 + {SPRING}/4*(x-y)^2 + {SPRING}/2*z^2"
    )
    for _ in range(n_particles):
        force.addParticle(system.addParticle(MASS))
    system.addForce(force)
    return system


def build_integrator(temperature=300):
    return openmm.LangevinMiddleIntegrator(temperature, 10.0, 0.008)


def build_engine(thermostat=None):
    topology = md.Topology()
    topology.add_atom("C", md.element.carbon, topology.add_residue("UNK", topology.add_chain()))
    engine = ops_openmm.Engine(
        paths.engines.MDTrajTopology(topology),
        build_system(),
        thermostat or build_integrator(),
        options={"n_steps_per_frame": 2, "n_frames_max": 1000},
    )
    engine.initialize("Reference")
    return engine


class Projection(FramesCV):
    def __init__(self, name, direction):
        super().__init__(name, [name])
        self.direction = direction

    def _compute(self, frames):
        return frames.xyz @ self.direction

    def to_dict(self):
        return {"name": self.name, "direction": self.direction.tolist()}

    @classmethod
    def from_dict(cls, dct):
        return cls(dct["name"], np.array(dct["direction"]))


def build_states():
    u = Projection("u", U)
    return [
        paths.CVDefinedVolume(u, -np.inf, -EDGE).named("A"),
        paths.CVDefinedVolume(u, EDGE, np.inf).named("B"),
    ]


def build_bias(name):
    force = openmm.CustomExternalForce({"u": "(x+y)/sqrt(2)"}.get(name, name))
    force.addParticle(0)
    return ocx.BiasCoordinate(name, force)


def sample_windows(centers, n_samples, *, on="u", stiffness=8000, engine=None, **options):
    options = {"steps_per_sample": 15, "seed": 0, **options}
    sampler = ocx.UmbrellaSampler(
        engine or build_engine(), [build_bias(name) for name in on], **options
    )
    return sampler.run(Frames(np.zeros((1, 1, 3))), centers, stiffness, n_samples, progress=False)


def compute_exact_free_energy(x_edges, y_edges=(-0.4, 0.4), points=40):
    """Compute the free energy of each bin by quadrature, in kJ/mol."""
    weights = np.empty((len(x_edges) - 1, len(y_edges) - 1))
    for i, j in np.ndindex(weights.shape):
        x, y = (
            edges[k] + (edges[k + 1] - edges[k]) * (np.arange(n) + 0.5) / n
            for edges, k, n in ((x_edges, i, points), (y_edges, j, 10 * points))
        )
        weights[i, j] = np.exp(-compute_energy(x[:, None], y) / KT).mean()
    return -KT * np.log(weights.squeeze())


def compute_brute_force_rate(n_particles=300, n_frames=4000):
    """Count transitions per ps in unbiased dynamics, with the standard error."""
    integrator = build_integrator()
    integrator.setRandomNumberSeed(1)
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(build_system(n_particles), integrator, platform)
    context.setPositions(np.tile(WELL * U, (n_particles, 1)))
    integrator.step(200)
    last_states, transitions = np.zeros(n_particles), 0
    for _ in range(n_frames):
        integrator.step(2)
        u = context.getState(getPositions=True).getPositions(asNumpy=True)._value @ U
        current_states = np.where(abs(u) > EDGE, np.sign(u), last_states)
        transitions += np.count_nonzero(current_states * last_states < 0)
        last_states = current_states
    time = n_particles * n_frames * 2 * 0.008
    return transitions / time, transitions**0.5 / time
