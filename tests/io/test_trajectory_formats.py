"""One suite for every trajectory format that MDTraj can write."""

import shutil
import subprocess
import warnings

import mdtraj as md
import netCDF4
import numpy as np
import openmm
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.trajectory_files import iter_frames

FRAME_COUNT, ATOM_COUNT, TOLERANCE = 11, 200, 2e-3
BINARY_FORMATS = ["dcd", "xtc", "trr", "nc"]
TEXT_FORMATS = ["gro", "xyz", "lammpstrj", "mdcrd", "arc"]
OTHER_FORMATS = ["ncdf", "h5", "hdf5", "dtr", "xyz.gz", "pdb", "pdb.gz", "cif", "cif.gz"]
RESTART_FORMATS = ["rst7", "inpcrd", "ncrst", "xml"]
ALL_FORMATS = BINARY_FORMATS + TEXT_FORMATS + OTHER_FORMATS + RESTART_FORMATS


@pytest.fixture(scope="module")
def whole():
    """Linear ligands without bonds, each longer than half of a box that changes over time."""
    topology = md.Topology()
    chain = topology.add_chain()
    for number in range(1, ATOM_COUNT // 20 + 1):
        residue = topology.add_residue("LIG", chain, number)
        for index in range(20):
            topology.add_atom(f"C{index}", md.element.carbon, residue)
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(FRAME_COUNT, ATOM_COUNT // 20, 1, 3))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    xyz = rng.uniform(0.1, 2.9, directions.shape) + 0.12 * np.arange(20)[:, None] * directions
    lengths = np.outer(3 + 0.01 * np.arange(FRAME_COUNT), np.ones(3))
    xyz = xyz.reshape(FRAME_COUNT, -1, 3)
    return md.Trajectory(xyz, topology, None, lengths, np.full_like(lengths, 90))


def write_file(trajectory, directory, suffix):
    path = directory / f"run.{suffix}"
    if suffix == "arc":
        path.write_text("".join(map(format_arc_frame, trajectory)))
    elif suffix == "xml":
        system = openmm.System()
        for _ in range(trajectory.n_atoms):
            system.addParticle(12)
        platform = openmm.Platform.getPlatformByName("Reference")
        context = openmm.Context(system, openmm.VerletIntegrator(1), platform)
        context.setPeriodicBoxVectors(*trajectory.openmm_boxes(0))
        context.setPositions(trajectory.openmm_positions(0))
        state = context.getState(positions=True, velocities=True)
        path.write_text(openmm.XmlSerializer.serialize(state))
    elif suffix in RESTART_FORMATS:
        getattr(trajectory[0], "save_netcdfrst" if suffix == "ncrst" else "save_amberrst7")(path)
    elif suffix == "hdf5":
        trajectory.save_hdf5(str(path))
    else:
        trajectory.save(str(path))
    return path


def format_arc_frame(frame):
    cell = [*10 * frame.unitcell_lengths[0], *frame.unitcell_angles[0]]
    atoms = [
        f"{i + 1} C {x:.4f} {y:.4f} {z:.4f} 1 {i + 2 if i % 20 < 19 else i}\n"
        for i, (x, y, z) in enumerate(10 * frame.xyz[0])
    ]
    return "".join([f"{frame.n_atoms}\n", " ".join(map(str, cell)), "\n", *atoms])


def read_file(path, topology, **options):
    with warnings.catch_warnings(action="error", category=ocx.CommittorWarning):
        return Frames.concatenate(iter_frames(path, topology, **options))


def wrap_atoms(trajectory):
    wrapped = trajectory[:]
    wrapped.xyz = trajectory.xyz % trajectory.unitcell_lengths[:, None]
    return wrapped


@pytest.mark.parametrize("suffix", ALL_FORMATS)
def test_iter_frames_reads_even_strides_across_chunks(whole, tmp_path, suffix):
    path = write_file(whole, tmp_path, suffix)
    expected = whole.xyz[:1] if suffix in RESTART_FORMATS else whole.xyz
    for stride, chunk in [(1, 4), (3, 2), (5, 1), (20, 4)]:
        chunks = list(iter_frames(path, whole.topology, chunk, stride))
        assert max(map(len, chunks)) <= chunk
        xyz = np.concatenate([part.xyz for part in chunks])
        np.testing.assert_allclose(xyz, expected[::stride], atol=TOLERANCE)


@pytest.mark.parametrize("suffix", [name for name in ALL_FORMATS if "xyz" not in name])
def test_iter_frames_joins_split_molecules(whole, tmp_path, suffix):
    # These formats store one box, and MDTraj's writers take the first.
    has_one_frame = suffix in RESTART_FORMATS or suffix.startswith(("pdb", "cif"))
    expected = whole[0] if has_one_frame else whole
    wrapped = wrap_atoms(expected)
    assert np.abs(wrapped.xyz - expected.xyz).max() > 2
    frames = read_file(write_file(wrapped, tmp_path, suffix), whole.topology, chunk=4)
    np.testing.assert_allclose(frames.xyz, expected.xyz, atol=TOLERANCE)
    np.testing.assert_allclose(frames.box, expected.unitcell_vectors, atol=TOLERANCE)


@pytest.mark.parametrize("suffix", BINARY_FORMATS + TEXT_FORMATS)
def test_iter_frames_reports_whole_frames_of_truncated_file(whole, tmp_path, suffix):
    sizes = [write_file(whole[:count], tmp_path, suffix).stat().st_size for count in (7, 8)]
    path = write_file(whole, tmp_path, suffix)
    content = path.read_bytes()
    for size in (sizes[0] + 9, sum(sizes) // 2, sizes[1] - 4):
        path.write_bytes(content[:size])
        with pytest.warns(ocx.CommittorWarning, match="Only its 7 whole frames"):
            frames = Frames.concatenate(iter_frames(path, whole.topology, 4))
        np.testing.assert_allclose(frames.xyz, whole.xyz[:7], atol=TOLERANCE)


@pytest.mark.parametrize("suffix", [*BINARY_FORMATS, *TEXT_FORMATS])
@pytest.mark.parametrize(("position", "size"), [(0.503, 4096), (0.29, 512), (0.76, 512)])
def test_iter_frames_rejects_zeroed_bytes(whole, tmp_path, suffix, position, size):
    path = write_file(whole, tmp_path, suffix)
    content = bytearray(path.read_bytes())
    start = int(position * len(content))
    content[start : start + size] = bytes(size)
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"Cannot read .*run\.{suffix}"):
        read_file(path, whole.topology)


@pytest.mark.parametrize("suffix", [*BINARY_FORMATS, "xyz", "lammpstrj", "mdcrd", "rst7"])
def test_iter_frames_rejects_other_atom_count(whole, tmp_path, suffix):
    with pytest.raises(ValueError, match="as a trajectory of 190 atoms"):
        read_file(write_file(whole, tmp_path, suffix), whole.topology.subset(range(190)))


@pytest.mark.parametrize("header_count", [0, 3, 500])
def test_iter_frames_ignores_stale_dcd_header(whole, tmp_path, header_count):
    path = write_file(whole, tmp_path, "dcd")
    content = path.read_bytes()
    path.write_bytes(content[:8] + np.int32(header_count).tobytes() + content[12:])
    np.testing.assert_allclose(read_file(path, whole.topology).xyz, whole.xyz, atol=1e-5)


def test_iter_frames_rejects_unwritten_netcdf_frame(whole, tmp_path):
    path = write_file(whole, tmp_path, "nc")
    with netCDF4.Dataset(path, "a") as file:
        file["time"][FRAME_COUNT] = 1
    with pytest.raises(ValueError, match="frame 11 has missing"):
        read_file(path, whole.topology)


def test_iter_frames_skips_trr_frames_without_coordinates(whole, tmp_path):
    content = write_file(whole, tmp_path, "trr").read_bytes()
    frames = np.frombuffer(content, ">i4").reshape(FRAME_COUNT, -1).copy()
    frames[1::2, [13, 14]] = frames[1::2, [14, 13]]  # The sizes of positions and velocities.
    (tmp_path / "run.trr").write_bytes(frames.tobytes())
    for stride in (1, 2):
        xyz = read_file(tmp_path / "run.trr", whole.topology, stride=stride).xyz
        np.testing.assert_array_equal(xyz, whole.xyz[:: 2 * stride])


def test_iter_frames_scales_fractional_lammps_coordinates(whole, tmp_path):
    fractional = whole[:]
    fractional.xyz = whole.xyz / whole.unitcell_lengths[:, None] / 10
    path = write_file(fractional, tmp_path, "lammpstrj")
    path.write_text(path.read_text().replace("xu yu zu", "xs ys zs"))
    np.testing.assert_allclose(read_file(path, whole.topology).xyz, whole.xyz, atol=TOLERANCE)


@pytest.mark.skipif(not shutil.which("gmx"), reason="GROMACS is not installed.")
@pytest.mark.parametrize("suffix", ["pdb", "gro", "trr", "xtc"])
def test_iter_frames_reads_gromacs_output_with_changing_box(whole, tmp_path, suffix):
    source = write_file(wrap_atoms(whole), tmp_path, "trr")
    structure, path = write_file(whole[0], tmp_path, "gro"), tmp_path / f"converted.{suffix}"
    command = ["gmx", "trjconv", "-f", source, "-s", structure, "-o", path]
    subprocess.run(command, input=b"0\n", capture_output=True, check=True)
    np.testing.assert_allclose(read_file(path, structure).xyz, whole.xyz, atol=TOLERANCE)


def test_iter_frames_ignores_false_bond_between_chains(whole, tmp_path):
    topology = whole.topology.copy()
    topology.add_bond(topology.atom(19), topology.atom(20))
    separated = whole[:1]
    separated.xyz[0, 20:40] += separated.xyz[0, 19] - separated.xyz[0, 20] + [1.8, 0, 0]
    frames = read_file(write_file(separated, tmp_path, "trr"), topology)
    np.testing.assert_array_equal(frames.xyz, separated.xyz)


def test_table_cv_identifies_frames_of_file_with_split_molecules(whole, tmp_path):
    path = write_file(wrap_atoms(whole), tmp_path, "xtc")
    stored, values = md.load(path, top=whole.topology), np.arange(FRAME_COUNT)
    np.savetxt(tmp_path / "COLVAR", values + 0.5, header="! FIELDS d", comments="#")
    for source in (path, stored):
        cv = ocx.read_colvar(tmp_path / "COLVAR", source, top=whole.topology)
        for frames in (path, stored):
            data = ocx.read_trajectories(frames, [cv], top=whole.topology, progress=False)
            np.testing.assert_array_equal(data.x[:, 0], values + 0.5)


@pytest.mark.parametrize("suffix", ["rst7", "ncrst", "cif"])
def test_starting_points_reads_single_structures(whole, tmp_path, suffix):
    points = ocx.starting_points(write_file(whole[0], tmp_path, suffix), 1, top=whole.topology)
    np.testing.assert_allclose(points.frames.xyz, whole.xyz[:1], atol=TOLERANCE)
