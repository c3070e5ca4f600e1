import shutil
from pathlib import Path

import mdtraj as md
import numpy as np
import openpathsampling as paths
import psutil
import pytest
from openpathsampling.engines import gromacs

from ops_committor_xai import CommittorCollector
from ops_committor_xai.data.dynamics import Dynamics
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.utils.exceptions import IncompatibleDataError

pytestmark = [
    pytest.mark.skipif(not shutil.which("gmx"), reason="needs GROMACS"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

LATTICE = 0.3 + 0.7 * np.indices((4, 4, 4)).reshape(3, -1).T
FRAMES = Frames(LATTICE[None], 2.8 * np.eye(3)[None])
TOP = """#include "argon.itp"
[ moleculetype ]
AR 1
[ atoms ]
1 AR 1 AR AR 1 0
[ system ]
Argon
[ molecules ]
AR 64
"""
MDP = """dt = 0.002
nstxout = 10
nstvout = 10
tc-grps = System
tau-t = 1
ref-t = 300
verlet-buffer-tolerance = -1
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_argon(mdp="integrator = sd", epsilon="1.0", **options):
    atoms = "".join(
        f"{i:5d}{'AR':5}{'AR':>5}{i:5d}{x:8.3f}{y:8.3f}{z:8.3f}\n"
        for i, (x, y, z) in enumerate(LATTICE, 1)
    )
    Path("argon.itp").write_text(
        f"[ defaults ]\n1 2\n[ atomtypes ]\nAR 18 39.9 0 A 0.34 {epsilon}\n"
    )
    Path("a.gro").write_text(f"Argon\n64\n{atoms}2.8 2.8 2.8\n")
    Path("a.top").write_text(TOP)
    Path("a.mdp").write_text(f"{MDP}{mdp}\n")
    options = {"grompp_args": "-maxwarn 5", "mdrun_args": "-nt 1", "n_frames_max": 500, **options}
    engine = gromacs.Engine("a.gro", "a.mdp", "a.top", options)
    r = paths.MDTrajFunctionCV("r", md.compute_distances, engine.topology, atom_pairs=[[0, 1]])
    return engine, [paths.CVDefinedVolume(r, 0, 0.68), paths.CVDefinedVolume(r, 0.72, 9)]


def test_brownian_shots_commit():
    setup = build_argon("integrator = bd\nbd-fric = 1000")
    assert CommittorCollector(*setup, seed=0).run(FRAMES, 2).n_shots == 2


def test_resume_rejects_changed_include_file():
    CommittorCollector(*build_argon(), "a.shots", seed=0).run(FRAMES, 1)
    with pytest.raises(IncompatibleDataError, match=r"0\.34 1\.0' in one and .*0\.34 50"):
        CommittorCollector(*build_argon(epsilon="50"), "a.shots").run(FRAMES, 2)


def test_inputs_are_compared_by_meaning():
    reference = Dynamics.from_engine(build_argon()[0])
    mdp = "Integrator = SD ; noise\nld_seed = 4\nnstlog = 7\nrvdw = 1.00\npcoupl = no"
    assert reference.find_difference(Dynamics.from_engine(build_argon(mdp, "1.000")[0])) is None
    other = Dynamics.from_engine(build_argon("integrator = sd\ncomm-mode = none")[0])
    assert "comm-mode is Linear in one and none" in reference.find_difference(other)


def test_thread_arguments_override_the_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As in a Dask worker.
    setup = build_argon(mdrun_args="-ntmpi 1 -ntomp 2 -cpo state_{next_traj}.cpt")
    assert CommittorCollector(*setup, seed=0).run(FRAMES, 1).n_shots == 1
    assert not [*Path().glob("*{*")]


@pytest.mark.skipif(not shutil.which("timeout"), reason="needs a launcher")
def test_mdrun_under_a_launcher_is_ended(tmp_path):
    setup = build_argon(gmx_executable="timeout 60 gmx ", n_frames_max=10**6)
    assert CommittorCollector(*setup, seed=0).run(FRAMES, 1).n_shots == 1
    processes = psutil.process_iter(["cmdline", "cwd"])
    local = [p.info["cmdline"] or [] for p in processes if p.info["cwd"] == str(tmp_path)]
    assert not [command for command in local if "mdrun" in command]


@pytest.mark.filterwarnings("ignore:.*entered no state")
def test_capped_shot_continues_from_its_last_frame():
    engine, _ = build_argon("integrator = md\ncomm-mode = none", epsilon="0")
    x = paths.FunctionCV("x", lambda snapshot: abs(snapshot.xyz[0][0] - 0.3))
    states = [paths.CVDefinedVolume(x, -2, -1), paths.CVDefinedVolume(x, 0.1, 9)]
    options = {"temperature": 300, "state_fraction": 0, "seed": 0}
    expected = CommittorCollector(engine, states, **options).run(FRAMES, 1)
    collector = CommittorCollector(engine, states, max_length=2, **options)
    assert collector.run(FRAMES, 1).n_shots == 0
    assert collector.continue_capped_shots(500).table.equals(expected.table)
