import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import openpathsampling as paths
import pytest
from click.testing import CliRunner
from openpathsampling.engines import toy

import ops_committor_xai as ocx
from benchmarks.reference import campaigns
from benchmarks.reference.channels import build_sampler
from ops_committor_xai.cli.main import main
from ops_committor_xai.sampling.guided.logbook import get_logbook_path
from ops_committor_xai.utils.exceptions import UntrustedCodeError
from ops_committor_xai.utils.progress import CommittorWarning

STOCK_READER = """
import json, sys
sys.modules["ops_committor_xai"] = None
import openpathsampling as paths
for file in sys.argv[1:]:
    if file.endswith(".db"):
        from openpathsampling.experimental.storage import Storage, monkey_patch_all
        monkey_patch_all(paths)
    storage = (Storage if file.endswith(".db") else paths.Storage)(file, "r")
    steps, scheme = list(storage.steps), storage.schemes[0]
    scheme.move_summary(steps, output=sys.stderr)
    for step in steps:
        step.active.sanity_check()
    shots = [c.details for s in steps for c in s.change if hasattr(c.details, "shot_outcomes")]
    print(json.dumps([[s.mccycle for s in steps], [d.shot_outcomes for d in shots]]))
"""


def compute_phi(snapshot):
    import mdtraj  # OPS stores a function without its globals.

    return float(mdtraj.compute_dihedrals(snapshot.md, [[4, 6, 8, 14]])[0, 0])


def run_extension(*args, **options):
    return ocx.extend_campaign(*args, trust=True, seed=0, progress=False, **options)


def count_outcomes(path):
    return ocx.read_shots(path, trust=True, progress=False).counts.sum(axis=0)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A stock campaign of 30 steps in each format, its bytes, and its extension."""
    directory = tmp_path_factory.mktemp("extended")
    subprocess.run([sys.executable, campaigns.__file__, directory, ".db", "two_way:30"], check=True)
    campaigns.run_campaign("two_way", directory / "two_way.nc", 30)
    files = directory / "two_way.nc", directory / "two_way.db"
    return [
        (file, file.read_bytes(), run_extension(file, 10, walker=file is files[1]))
        for file in files
    ]


def test_extend_campaign_writes_new_file_and_trains_on_stock_shots(extended):
    for file, content, extension in extended:
        assert file.read_bytes() == content
        assert extension.path.name == f"two_way_part2{file.suffix}"
        logbook = ocx.CommittorSelector.from_campaign(extension.path).logbook
        assert logbook.shots[0].model_version == 1
        # The features are double precision, and the file stores single precision.
        assert np.float32(logbook.x[0][0]) in ocx.read_paths(file)[-1].xyz
        assert (
            logbook.data.counts.sum(axis=0).tolist()
            == count_outcomes([file, extension.path]).tolist()
        )
    assert paths.TPSNetwork.to_dict is paths.high_level.network.GeneralizedTPSNetwork.to_dict


def test_extend_campaign_with_states_needs_no_stored_state_code(tmp_path):
    system = ocx.alanine_dipeptide(seed=1)
    phi = paths.FunctionCV("phi", compute_phi)
    states = [
        paths.CVDefinedVolume(phi, state.lambda_min, state.lambda_max).named(state.name)
        for state in system.states
    ]
    system = replace(system, states=tuple(states))
    system.run_tps(tmp_path / "tps.nc", 2, seed=0, progress=False)
    options = {"features": [ocx.DihedralsCV("dihedrals", system.topology)], "progress": False}
    with pytest.raises(UntrustedCodeError):
        ocx.extend_campaign(tmp_path / "tps.nc", 2, **options)
    extension = ocx.extend_campaign(tmp_path / "tps.nc", 2, states=states, seed=0, **options)
    assert (extension.first_step, extension.last_step) == (3, 4)


def test_stock_ops_reads_both_formats_without_this_package(extended):
    files = [extension.path for _, _, extension in extended]
    command = [sys.executable, "-c", STOCK_READER, *files]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    for file, line in zip(files, lines, strict=True):
        step_numbers, outcomes = json.loads(line)
        assert step_numbers == list(range(31, 41))
        assert np.unique(outcomes, return_counts=True)[1].tolist() == count_outcomes(file).tolist()


def test_extend_campaign_resumes_model_and_shots_after_kill(extended, tmp_path):
    killed = tmp_path / "killed.db"
    command = ["committor-xai", "extend", extended[1][2].path, "--steps=9999", "--trust"]
    command[0] = shutil.which("committor-xai", path=os.path.dirname(sys.executable))  # noqa: PTH120
    with subprocess.Popen([*command, "--out", killed]) as run:
        while run.poll() is None:
            if (
                get_logbook_path(killed).exists()
                and get_logbook_path(killed).read_bytes().count(b"SHOT") > 25
            ):
                run.kill()
            time.sleep(0.1)
    assert run.returncode == -signal.SIGKILL
    before = ocx.CommittorSelector.from_campaign(killed)
    extension = run_extension(killed, 3, freeze=True)
    after = ocx.CommittorSelector.from_campaign(extension.path).logbook
    assert before.logbook.schedule.version > 1
    assert extension.model.to_bytes() == before.model.to_bytes()
    assert [shot.step for shot in after.shots] == list(range(31, extension.last_step + 1))
    assert after.origin["options"]["walker"]
    parts = [extended[1][0], extended[1][2].path, killed, extension.path]
    assert after.data.counts.sum(axis=0).tolist() == count_outcomes(parts).tolist()


def test_extend_campaign_keeps_logbook_of_destroyed_file(extended, tmp_path):
    file, _, extension = extended[1]
    for source_path in (file, extension.path, get_logbook_path(extension.path)):
        shutil.copy(source_path, tmp_path)
    (tmp_path / extension.path.name).write_bytes(b"")
    with pytest.warns(CommittorWarning, match="continues from the end of two_way.db"):
        resumed = run_extension(tmp_path / extension.path.name, 1)
    assert resumed.first_step == 31
    assert len(ocx.CommittorSelector.from_campaign(resumed.path).logbook.shots) == 11


def test_extend_command_requires_temperature_at_constant_energy(tmp_path):
    system, file = campaigns.Toy(".nc"), tmp_path / "nve.nc"
    system.engine.options["integ"] = toy.LeapfrogVerletIntegrator(0.1)
    scheme = paths.OneWayShootingMoveScheme(paths.TPSNetwork(*system.states), engine=system.engine)
    storage = paths.Storage(str(file), "w", template=system.points[0])
    build_sampler(scheme, system.path(), storage).run(2)
    storage.close()

    def run_command(*options):
        return CliRunner().invoke(main, ["extend", str(file), "--steps=4", *options]).output

    assert "--trust" in run_command()
    assert "constant energy" in run_command("--trust")
    assert not (tmp_path / "nve_part2.nc").exists()
    output = run_command("--trust", "--temperature=1")
    assert "Do not pool their paths" in output
    assert "Steps 3 to 6 are in" in output
    assert count_outcomes(tmp_path / "nve_part2.nc").sum() == 8
    assert "extend that file" in run_command("--trust", "--temperature=1")
