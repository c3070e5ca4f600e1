import shutil

import mdtraj as md
import numpy as np
import openmm
import openpathsampling as paths
import pytest
from openmm import app, unit
from openpathsampling.engines import gromacs as ops_gromacs
from openpathsampling.engines import openmm as ops_openmm
from scipy import stats

from ops_committor_xai import CommittorCollector
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.sampling.collector.geometry import build_direct_kernel
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.utils.units import strip_units


def make_distance_states(topology, pair, start, margin):
    r = paths.MDTrajFunctionCV("r", md.compute_distances, topology, atom_pairs=[pair])
    near, far = (0.0, start - margin), (start + margin, 9.0)
    return [paths.CVDefinedVolume(r, *near).named("A"), paths.CVDefinedVolume(r, *far).named("B")]


@pytest.fixture(scope="module")
def water():
    """A small box of four-site water under a barostat: the engine, and a relaxed frame."""
    force_field = app.ForceField("tip4pew.xml")
    box = app.Modeller(app.Topology(), [])
    box.addSolvent(force_field, model="tip4pew", boxSize=openmm.Vec3(1.2, 1.2, 1.2))
    system = force_field.createSystem(box.topology, app.CutoffPeriodic, 0.5 * unit.nanometer)
    system.addForce(openmm.MonteCarloBarostat(1.0, 300, 1))
    topology = paths.engines.MDTrajTopology(md.Topology.from_openmm(box.topology))
    integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.002)
    engine = ops_openmm.Engine(topology, system, integrator, options={"n_steps_per_frame": 5})
    engine.initialize("Reference")
    engine.simulation.context.setPositions(box.positions)
    engine.simulation.minimizeEnergy(maxIterations=10)
    return engine, engine.current_snapshot


@pytest.mark.parametrize("platform", ops_openmm.Engine.available_platforms()[:2])
def test_run_supports_four_site_water_with_barostat(water, platform, tmp_path):
    engine, frame = water
    start = float(md.compute_distances(frame.md, [[0, 4]])[0, 0])
    states = make_distance_states(engine.topology, [0, 4], start, 0.01)
    storage = paths.Storage(str(tmp_path / "water.nc"), "w", template=frame)
    collector = CommittorCollector(engine, states, storage=storage, platform=platform, seed=0)
    assert collector.run([frame], 4, pairs=True).n_shots == 4
    trials = [step.change.trials[0].trajectory for step in storage.steps]
    for trial in trials:
        velocities = strip_units(trial[0].velocities)
        assert not velocities[3::4].any()
        assert velocities[::4].std() == pytest.approx(0.35, rel=0.3)
        site = np.linalg.norm(trial[-1].xyz[3::4] - trial[-1].xyz[::4], axis=1)
        assert site == pytest.approx(0.0125, abs=1e-4)
    assert len({round(strip_units(t[-1].box_vectors)[0, 0], 5) for t in trials}) > 1
    storage.close()


def test_run_joins_molecules_split_across_box(water):
    engine, frame = water
    states = make_distance_states(engine.topology, [0, 4], 5.0, 0.01)
    xyz, box = frame.xyz.copy(), strip_units(frame.box_vectors)
    xyz[1] += box[0]
    shots = CommittorCollector(engine, states).run(Frames(xyz[None], box[None]), 1)
    assert shots.coordinates[0] == pytest.approx(frame.xyz, abs=1e-5)
    assert shots.topology == engine.topology.mdtraj
    with pytest.raises(ValueError, match="periodic, but the frames have no box"):
        CommittorCollector(engine, states).run(Frames(xyz[None]), 1)


def test_openmmtools_integrator_gives_same_committor(peptide, peptide_frames, tmp_path):
    integrators = pytest.importorskip("openmmtools.integrators")
    integrator = integrators.VVVRIntegrator(
        300 * unit.kelvin, 1 / unit.picosecond, 2 * unit.femtosecond
    )
    engine, frames = peptide.engine.from_new_options(integrator), peptide_frames[:1]
    engine.initialize("Reference")
    collector = CommittorCollector(engine, peptide.states, tmp_path / "a.shots", seed=0)
    assert collector.config.temperature == pytest.approx(300)
    collector.run(frames, 10)
    engine.current_snapshot = frames[0]
    engine.generate_next_frame()  # This changes the integrator's variables, but not the system.
    openmmtools_counts = collector.run(frames, 150).counts[0]
    openmm_counts = (
        CommittorCollector(peptide.engine, peptide.states, seed=1).run(frames, 300).counts[0]
    )
    assert stats.fisher_exact([openmmtools_counts, openmm_counts]).pvalue > 1e-3


def test_run_calls_overridden_generate_next_frame(peptide, peptide_frames):
    class CountingEngine(ops_openmm.Engine):
        n_frames = 0

        def generate_next_frame(self):
            self.n_frames += 1
            return super().generate_next_frame()

    integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.002)
    engine = CountingEngine(peptide.topology, peptide.engine.system, integrator)
    engine.initialize("Reference")
    shots = CommittorCollector(engine, peptide.states, seed=0).run(peptide_frames, 2)
    assert shots.n_shots == 6
    assert engine.n_frames == shots.table.length.sum()


TOP = """[ defaults ]
1 2 no 1.0 1.0
[ atomtypes ]
C 6 12.0 0.0 A 0.0 0.0
[ moleculetype ]
LIGHT 1
[ atoms ]
1 C 1 LIG C 1 0.0 20.0
[ moleculetype ]
HEAVY 1
[ atoms ]
1 C 1 HEA C 1 0.0 30.0
[ system ]
Three free atoms
[ molecules ]
HEAVY 2
LIGHT 1
"""
GRO = """Three free atoms
3
    1HEA      C    1   1.000   1.000   1.000
    2HEA      C    2   1.800   1.000   1.000
    3LIG      C    3   1.800   2.000   1.000
   3.00000   3.00000   3.00000
"""
MDP = """integrator = sd
dt = 0.002
nsteps = 10
nstxout = 10
nstvout = 10
comm-mode = none
tc-grps = System
tau_t = 50 ; ps
ref_t = 300
ld_seed = 1
"""


@pytest.mark.skipif(not shutil.which("gmx"), reason="needs GROMACS")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gromacs_shooter_uses_drawn_velocities_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.top": TOP, "a.gro": GRO, "a.mdp": MDP}.items():
        (tmp_path / name).write_text(text)
    engine = ops_gromacs.Engine("a.gro", "a.mdp", "a.top", {"mdrun_args": "-nt 1"})
    assert MaxwellBoltzmann(engine).masses[:, 0].tolist() == [30, 30, 20]
    # Free flight along x: the velocities decide, and the halves of a pair end opposite.
    x = paths.FunctionCV("x", lambda snapshot: snapshot.xyz[0][0])
    states = [paths.CVDefinedVolume(x, 0, 0.999), paths.CVDefinedVolume(x, 1.001, 2)]
    files = set(tmp_path.rglob("*"))
    collector = CommittorCollector(engine, states, "a.shots", max_length=200, seed=0)
    shots = collector.run([engine.template], 6, pairs=True)
    assert shots.pairs[0, 0, 1] + shots.pairs[0, 1, 0] == 3
    assert set(tmp_path.rglob("*")) - files == {tmp_path / "a.shots"}


@pytest.mark.parametrize("tilt", [0.0, 0.4])
@pytest.mark.parametrize(
    ("function", "keyword", "atoms"),
    [
        (md.compute_distances, "atom_pairs", [7, 2]),
        (md.compute_angles, "angle_indices", [7, 2, 20]),
        (md.compute_dihedrals, "indices", [7, 2, 20, 0]),
    ],
)
def test_direct_kernel_matches_mdtraj(peptide, function, keyword, atoms, tilt):
    xyz = np.random.default_rng(0).uniform(-3, 3, (50, 22, 3))
    box = np.array([[[2, 0, 0], [tilt, 2.2, 0], [-tilt, tilt, 2.4]]] * 50)
    trajectory = md.Trajectory(xyz, peptide.topology.mdtraj)
    trajectory.unitcell_vectors = box
    cv = paths.MDTrajFunctionCV("cv", function, peptide.topology, **{keyword: [atoms]})
    assert build_direct_kernel(cv, 22)(xyz, box) == pytest.approx(
        function(trajectory, [atoms]), abs=1e-4
    )
