"""read_shots on files that stock OPS wrote, compared with a log of the engine calls."""

import pickle
from collections import Counter

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.io.ops.hdf5 import compute_checksum
from ops_committor_xai.utils.progress import CommittorWarning
from tests.io.conftest import read_engine_log, run_script, start_script

NAMES_IN_BOTH_FORMATS = [
    "tps",
    "committor",
    "capped",
    "three_states",
    "alanine",
    "alanine_committor",
]
CAMPAIGN_NAMES = [name + suffix for name in NAMES_IN_BOTH_FORMATS for suffix in (".nc", ".db")] + [
    f"{name}.nc" for name in ("capped_committor", "both_ways", "two_types", "single")
]
CAMPAIGN_NAMES += ["blowing_up.db", "overdamped_committor.db"]


def round_coordinates(xyz):
    return tuple(np.ravel(xyz).astype(np.float32).round(4).tolist())


def count_engine_outcomes(log, halves=slice(None)):
    """Count shots by starting point and first state entered. A skipped half is one frame."""
    return Counter(
        (round_coordinates(half["start"]), half["state"] or "uncommitted")
        for step in log
        for half in step["halves"][halves]
        if half["frames"] > 1
    )


def count_read_outcomes(shots, rows=slice(None)):
    table = shots.table[rows]
    starts = map(round_coordinates, shots.coordinates[table["configuration"]])
    return Counter(zip(starts, table["outcome"], strict=True))


def create_toy_states(edge):
    x = paths.FunctionCV("x", lambda snapshot: snapshot.xyz[0][0])
    return [
        paths.CVDefinedVolume(x, -np.inf, -edge).named("left"),
        paths.CVDefinedVolume(x, edge, np.inf).named("right"),
    ]


@pytest.mark.parametrize("name", CAMPAIGN_NAMES)
def test_read_shots_matches_engine_outcomes(get_campaign, name):
    shots = ocx.read_shots(get_campaign(name))
    assert count_read_outcomes(shots) == count_engine_outcomes(read_engine_log(get_campaign(name)))
    assert shots.counts.sum() + shots.uncommitted.sum() == len(shots.table)
    assert len(set(shots.frames.compute_fingerprints())) == len(shots)


def test_fixture_campaigns_contain_edge_cases(get_campaign):
    steps = [step["halves"] for step in read_engine_log(get_campaign("tps.nc"))]
    assert any(second["frames"] == 1 for _, second in steps)
    capped = [step["halves"] for step in read_engine_log(get_campaign("capped.nc"))]
    assert {len(halves) for halves in capped if halves[-1]["overlong"]} == {1, 2}
    assert "failed" in ocx.read_shots(get_campaign("blowing_up.db")).table["outcome"].tolist()
    assert any(
        h["from_state"]
        for step in read_engine_log(get_campaign("fixed.nc"))
        for h in step["halves"]
    )


@pytest.mark.parametrize("name", ["tps.nc", "committor.nc", "alanine.nc"])
def test_read_shots_matches_shooting_point_analysis(get_campaign, name):
    storage = paths.Storage(str(get_campaign(name)), "r")
    shots = ocx.read_shots(storage)
    states = [storage.volumes[state] for state in shots.state_names]
    analysis = paths.ShootingPointAnalysis(storage.steps, states)
    stock = {
        round_coordinates(snapshot.xyz): [analysis[snapshot][state] for state in states]
        for snapshot in analysis.hash_representatives.values()
    }
    storage.close()
    assert (
        dict(zip(map(round_coordinates, shots.coordinates), shots.counts.tolist(), strict=True))
        == stock
    )


def test_shot_table_has_steps_lengths_pairs_and_source_paths(get_campaign):
    shots, log = ocx.read_shots(get_campaign("tps.db")), read_engine_log(get_campaign("tps.db"))
    expected_lengths = [
        [h["frames"] - 1 for h in step["halves"] if h["frames"] > 1] for step in log
    ]
    by_step = shots.table.groupby("step")
    assert by_step["length"].apply(sorted).tolist() == [
        sorted(lengths) for lengths in expected_lengths
    ]
    assert (
        (by_step["pair"].max() >= 0) == [len(lengths) == 2 for lengths in expected_lengths]
    ).all()
    assert shots.pairs.sum() == sum(len(lengths) == 2 for lengths in expected_lengths)
    assert set(shots.table["source_path"]) <= set(ocx.read_paths(get_campaign("tps.db")).ids)
    blocks = shots.table.assign(block=shots.blocks[shots.table["configuration"]])
    assert (blocks.groupby("source_path")["block"].nunique() == 1).all()


def test_read_shots_reads_openmm_box_and_topology(get_campaign):
    shots = ocx.read_shots(get_campaign("alanine.db"))
    assert shots.coordinates.shape[1:] == (22, 3)
    assert np.allclose(shots.box_vectors, 2 * np.eye(3))
    assert [residue.name for residue in shots.topology.residues] == ["ACE", "ALA", "NME"]
    assert ocx.read_shots(get_campaign("tps.nc")).box_vectors is None


def test_read_shots_notes_committor_bounds_for_unfinished_shots(get_campaign):
    shots = ocx.read_shots(get_campaign("capped_committor.nc"))
    total, right = len(shots.table), shots.counts[:, 1].sum()
    bounds = f"between {right / total:.2f} and {(right + shots.uncommitted.sum()) / total:.2f}"
    assert bounds in shots.notes[-1]


@pytest.mark.parametrize("name", ["forward_first.nc", "fixed.nc"])
def test_read_shots_counts_first_halves_unless_biases_cancel(get_campaign, name):
    shots, log = ocx.read_shots(get_campaign(name)), read_engine_log(get_campaign(name))
    assert (
        count_read_outcomes(shots)
        == count_engine_outcomes(log, slice(1))
        != count_engine_outcomes(log)
    )
    assert "only first halves" in shots.notes[0]


@pytest.mark.parametrize("name", ["tis.nc", "tis.db", "mstis.db"])
def test_read_shots_omits_tis_halves_that_depend_on_the_other(get_campaign, name):
    log = read_engine_log(get_campaign(name))
    # Only a backward half into the wrong state makes OPS skip the other half.
    expected = count_engine_outcomes([step for step in log if step["forward_first"]])
    expected += count_engine_outcomes([step for step in log if not step["forward_first"]], slice(1))
    assert all(step["halves"][1]["frames"] > 1 for step in log if step["forward_first"])
    assert count_read_outcomes(ocx.read_shots(get_campaign(name))) == expected
    assert expected != count_engine_outcomes(log)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("one_way.nc", "one-way shooting"),
        ("one_way.db", "one-way shooting"),
        ("kicks.nc", "small kicks"),
        ("own_modifier.nc", r"randomizers=\['OwnVelocities'\]"),
    ],
)
def test_read_shots_excludes_moves_without_resampled_velocities(get_campaign, name, cause):
    with pytest.raises(ValueError, match=f"no usable shots.*{cause}.*CommittorCollector"):
        ocx.read_shots(get_campaign(name))
    with pytest.warns(CommittorWarning, match=cause):
        merged = ocx.read_shots([get_campaign(name), get_campaign("committor.nc")])
    assert count_read_outcomes(merged) == count_engine_outcomes(
        read_engine_log(get_campaign("committor.nc"))
    )


def test_read_shots_accepts_declared_randomizer(get_campaign):
    shots = ocx.read_shots(get_campaign("own_modifier.nc"), randomizers=["OwnVelocities"])
    assert count_read_outcomes(shots) == count_engine_outcomes(
        read_engine_log(get_campaign("own_modifier.nc"))
    )


@pytest.mark.parametrize("name", ["tps.nc", "tps.db"])
def test_read_shots_orders_states_with_final_state_last(get_campaign, name):
    shots = ocx.read_shots(get_campaign(name))
    reordered = ocx.read_shots(get_campaign(name), states=["right", "left"])
    assert (shots.state_names, reordered.state_names) == (("left", "right"), ("right", "left"))
    assert (reordered.counts == shots.counts[:, ::-1]).all()
    with pytest.raises(ValueError, match=r"no volume named 'up'.*'left', 'right'"):
        ocx.read_shots(get_campaign(name), states=["left", "up"])


@pytest.mark.parametrize("name", ["vectors.nc", "vectors.db"])
def test_read_shots_handles_unnamed_states_on_array_cv(get_campaign, name):
    shots = ocx.read_shots(get_campaign(name))
    assert shots.state_names == ("A", "B")
    assert (
        shots.counts == ocx.read_shots(get_campaign(name), states=create_toy_states(0.6)).counts
    ).all()
    assert (
        ocx.read_shots(get_campaign(name), states=["B", "A"]).counts[:, ::-1] == shots.counts
    ).all()


def test_read_shots_labels_by_first_entry_into_wider_states(get_campaign):
    states = create_toy_states(0.25)
    storage = paths.Storage(str(get_campaign("committor.nc")), "r")
    expected = []
    for step in storage.steps:
        trial = step.change.canonical.trials[0].trajectory
        shot = trial if step.change.canonical.mover.direction == "forward" else trial.reversed
        expected.append(next(state.name for frame in shot for state in states if state(frame)))
    storage.close()
    default_outcomes = ocx.read_shots(get_campaign("committor.nc")).table["outcome"].tolist()
    assert (
        ocx.read_shots(get_campaign("committor.nc"), states).table["outcome"].tolist() == expected
    )
    assert expected != default_outcomes


def test_read_shots_rejects_overlapping_states(get_campaign):
    with pytest.raises(ValueError, match="overlap"):
        ocx.read_shots(get_campaign("committor.db"), states=create_toy_states(-0.5))


def test_read_shots_merges_files_with_equal_states(get_campaign):
    files = [get_campaign("tps.nc"), get_campaign("committor.db")]
    merged = ocx.read_shots(files)
    assert count_read_outcomes(merged) == sum(
        map(count_engine_outcomes, map(read_engine_log, files)), Counter()
    )
    duplicated = ocx.read_shots([files[0], files[0]])
    assert len(duplicated.table) == len(ocx.read_shots(files[0]).table)
    assert "count once" in duplicated.notes[0]

    with pytest.raises(ValueError, match=r"defined differently.*0\.6.*0\.7.*states="):
        ocx.read_shots([files[0], get_campaign("wider.db")])
    relabeled = ocx.read_shots([files[1], get_campaign("wider.db")], states=create_toy_states(0.6))
    assert relabeled.n_shots == 36


def test_read_shots_merges_library_states_across_formats(get_campaign):
    files = [get_campaign("alanine.nc"), get_campaign("alanine_committor.db")]
    assert ocx.read_shots(files).n_shots == sum(ocx.read_shots(file).n_shots for file in files)


def test_shots_are_picklable(get_campaign):
    shots = pickle.loads(pickle.dumps(ocx.read_shots(get_campaign("tps.nc"))))
    assert np.allclose(shots.featurize(["x"]).x[:, 0], shots.coordinates[:, 0, 0])


@pytest.mark.parametrize("name", ["tps.nc", "tps.db"])
def test_read_shots_does_not_modify_read_only_file(copy_campaign, name):
    file = copy_campaign(name)
    file.chmod(0o444)
    before = file.stat().st_mtime_ns
    assert ocx.read_shots(str(file)).n_shots > 0
    assert (file.stat().st_mtime_ns, [*file.parent.iterdir()]) == (before, [file])


def test_read_shots_reads_file_open_in_this_process(copy_campaign):
    file = copy_campaign("committor.nc")
    for mode in "ra":
        storage = paths.Storage(str(file), mode)
        for _ in range(3):
            assert ocx.read_shots(file).n_shots == len(storage.steps)
            assert storage.steps[-1].change.canonical.trials[0].trajectory[-1].xyz.any()
        storage.close()


@pytest.mark.parametrize("suffix", [".nc", ".db"])
def test_read_shots_reports_invalid_files(get_campaign, tmp_path, suffix):
    file = tmp_path / f"file{suffix}"
    with pytest.raises(FileNotFoundError, match="no file"):
        ocx.read_shots(file)
    valid_content = get_campaign(f"tps{suffix}").read_bytes()
    for content, cause in [
        (b"", "not an OPS file: it is empty"),
        (b"x,n_A,n_B\n", "not an OPS file"),
        (b"CDF\x02" + bytes(100), "AMBER"),
        (valid_content[:30], "cut short"),
        (valid_content[: len(valid_content) // 2], "cut short"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            ocx.read_shots(file)
    file.unlink()


@pytest.mark.parametrize(("suffix", "kill_count"), [(".nc", 4), (".db", 10)])
def test_read_shots_reads_completed_steps_of_killed_run(tmp_path, suffix, kill_count):
    run_script("kills.py", tmp_path, suffix, kill_count)
    for file in (tmp_path / f"killed{i}{suffix}" for i in range(kill_count)):
        log, files = read_engine_log(file), sorted(tmp_path.iterdir())
        shots = ocx.read_shots(file)
        assert count_read_outcomes(shots, shots.table["step"] <= len(log)) == count_engine_outcomes(
            log
        )
        assert sum(map(len, ocx.read_paths(file))) > 0
        assert sorted(tmp_path.iterdir()) == files, "Reading must not remove a journal."
        file.unlink()


def test_read_shots_does_not_block_running_simulation(tmp_path):
    file = tmp_path / "live.db"
    with start_script("kills.py", file) as run:
        assert run.stdout.readline() == "paused\n"
        shot_counts = [ocx.read_shots(file).n_shots]
        print(25, file=run.stdin, flush=True)
        while run.poll() is None and len(shot_counts) < 300:
            shot_counts.append(ocx.read_shots(file).n_shots)
    assert run.returncode == 0
    assert shot_counts == sorted(shot_counts)
    assert ocx.read_shots(file).table["step"].max() == 30


def test_read_shots_repairs_stale_hdf5_header(copy_campaign):
    """HDF5 states the file's end in its header, which it writes last."""
    file = copy_campaign("tps.nc")
    expected = ocx.read_shots(file).table
    with file.open("r+b") as raw:
        header = bytearray(raw.read(44))
        assert raw.read(4) == compute_checksum(bytes(header)).to_bytes(4, "little")
        header[11] = 1  # Still open for writing.
        header[28:36] = (file.stat().st_size - 40_000).to_bytes(8, "little")
        raw.seek(0)
        raw.write(header + compute_checksum(bytes(header)).to_bytes(4, "little"))
    assert ocx.read_shots(file).table.equals(expected)


def test_read_shots_deduplicates_collector_shots(tmp_path):
    toy = ocx.two_wells(barrier=3.0, n_spectators=0)
    files = [tmp_path / "steps.nc", tmp_path / "toy.shots"]
    storage = paths.Storage(str(files[0]), "w")
    storage.save(toy.snapshot)
    options = {"storage": storage, "max_length": 30, "max_failures": 1.0, "seed": 0}
    collector = ocx.CommittorCollector(toy.engine, toy.states, files[1], **options)
    collected = collector.run([toy.snapshot], 8, pairs=True)
    storage.close()
    for shots in (ocx.read_shots(files[0]), ocx.read_shots(files)):
        assert (shots.counts == collected.counts).all()
        assert shots.uncommitted[0] == collected.uncommitted[0] > 0
        assert (shots.pairs == collected.pairs).all()
    files[0].unlink()
