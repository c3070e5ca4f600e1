"""For any corruption of a file, its reader returns the right result or raises ValueError."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.explain.residue_table import read_gpcrdb
from ops_committor_xai.frames.residue_ranges import select_residues, select_site
from ops_committor_xai.models.classifier.labels import read_labels
from ops_committor_xai.sampling.guided.logbook import GuidedRunState, LogbookStore
from ops_committor_xai.systems.planted import villin
from ops_committor_xai.workflows.studies.data import StudyData

TESTS = Path(__file__).parents[1]
TRIAL_COUNT = 30
TABLE = pd.DataFrame({"r": np.arange(12) / 8, "n_A": np.arange(12) % 3, "n_B": 2})


def iter_truncations(content, seed=0):
    for end in [0, *np.random.default_rng(seed).integers(len(content), size=TRIAL_COUNT // 2)]:
        yield content[:end]


def iter_bit_flips(content, seed=0):
    """Yield copies with one bit flipped, half of them near the ends, where the headers are."""
    rng = np.random.default_rng(seed)
    margin = min(len(content), 200)
    for offsets in (
        rng.integers(len(content), size=TRIAL_COUNT),
        rng.integers(-margin, margin, TRIAL_COUNT),
    ):
        for offset in offsets:
            changed = bytearray(content)
            changed[offset] ^= 1 << rng.integers(8)
            yield bytes(changed)


def iter_accepted_results(read, path, contents):
    """Yield the result of `read` for each content that it accepts. Errors must name the file."""
    for content in contents:
        path.write_bytes(content)
        try:
            result = read(path)
        except ValueError as error:
            message = str(error)
        else:
            yield result
            continue
        assert path.name in message


def read_shot_records(path):
    shots = ocx.read_shots(path)
    return {
        (shots.coordinates[row.configuration].tobytes(), row.seed, row.direction, row.outcome)
        for row in shots.table.itertuples()
    }


def read_umbrella_records(path):
    samples = ocx.read_umbrella(path)
    return set(zip(samples.values[:, 0], map(bytes, samples.frames.xyz), strict=True))


def read_logbook_records(path):
    logbook = GuidedRunState.from_store(LogbookStore.read_complete(path))
    return set(zip(map(repr, logbook.shots), map(bytes, logbook.x), strict=True))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("io/version_1.shots", read_shot_records),
        ("sampling/umbrella/version1.umbrella", read_umbrella_records),
        ("sampling/guided/version1.nc.logbook", read_logbook_records),
    ],
)
def test_corrupt_journal_yields_only_written_records(name, read, tmp_path):
    original = TESTS / name
    content, intact, path = original.read_bytes(), read(original), tmp_path / original.name
    assert intact
    assert all(
        part <= intact for part in iter_accepted_results(read, path, iter_truncations(content))
    )
    # Damage to the last record is indistinguishable from an interrupted write.
    allowed = [intact, *iter_accepted_results(read, path, [content[:-1]])]
    assert all(
        part in allowed for part in iter_accepted_results(read, path, iter_bit_flips(content))
    )


def read_table_content(path):
    data = ocx.read_table(path)
    return data.names, data.x.tolist(), data.counts.tolist()


def read_study_content(path):
    study = StudyData.load(path, ocx.Features([ocx.CoordinatesCV("x", 1)]))
    return study.shots.x.tolist(), study.samples.values.tolist(), study.configurations.to_dict()


def save_study(path):
    features = ocx.Features([ocx.CoordinatesCV("x", 1)])
    shots = ocx.CommittorData(
        TABLE[["r"]].to_numpy(),
        TABLE[["n_A", "n_B"]].to_numpy(),
        features=features,
        pairs=np.zeros((12, 2, 2), int),
        blocks=np.arange(12),
    )
    samples = ocx.read_umbrella(TESTS / "sampling/umbrella/version1.umbrella")
    StudyData(shots, TABLE, samples, TABLE).save(path)


def make_copier(name):
    return lambda path: path.write_bytes((TESTS / name).read_bytes())


def read_model_bytes(path):
    return ocx.load_model(path).to_bytes()


@pytest.mark.parametrize(
    ("name", "write", "read"),
    [
        ("table.xlsx", lambda path: TABLE.to_excel(path, index=False), read_table_content),
        ("table.npz", lambda path: np.savez(path, **TABLE), read_table_content),
        ("packed.npz", lambda path: np.savez_compressed(path, **TABLE), read_table_content),
        ("study.npz", save_study, read_study_content),
        ("tsdar.ocx", make_copier("models/tsdar/tsdar_v1.ocx"), read_model_bytes),
        ("cnn.ocx", make_copier("models/classifier/cnn_v1.ocx"), read_model_bytes),
        ("forest.ocx", make_copier("models/classifier/forest_v1.ocx"), read_model_bytes),
    ],
)
def test_corrupt_archive_is_rejected_or_read_unchanged(name, write, read, tmp_path):
    write(path := tmp_path / name)
    content, intact = path.read_bytes(), read(path)
    assert all(
        result == intact
        for result in iter_accepted_results(
            read, path, [*iter_truncations(content), *iter_bit_flips(content)]
        )
    )


def make_labels_file(rng):
    labels = list(rng.choice(["open", "closed", "state 3"], 12))
    text = "frame,label\n" + "".join(f"{i},{label}\n" for i, label in enumerate(labels))
    return text, read_labels, labels


def make_residues_file(rng):
    numbers = sorted(rng.choice(400, 12, replace=False))
    rows = "".join(f"R{number},TM3,3.{40 + i}\n" for i, number in enumerate(numbers))
    expected = {number: f"3.{40 + i}" for i, number in enumerate(numbers)}
    return f"AAresSeq,protein_segment,BW\n{rows}", lambda p: dict(read_gpcrdb(p)["bw"]), expected


def make_colvar_file(rng):
    frames, values = (
        ocx.two_wells(n_spectators=2).build_snapshots(rng.normal(size=(12, 4))),
        rng.normal(size=12).round(4),
    )
    text = "#! FIELDS time d1\n" + "".join(f" {i}.0 {value}\n" for i, value in enumerate(values))
    return (
        text,
        lambda path: ocx.read_colvar(path, frames).compute(frames)[:, -1].tolist(),
        list(values),
    )


@pytest.mark.parametrize("make", [make_labels_file, make_residues_file, make_colvar_file])
def test_corrupt_text_is_rejected_or_differs_in_one_entry(make, tmp_path):
    text, read, expected = make(np.random.default_rng(0))
    path = tmp_path / "table.txt"
    assert list(iter_accepted_results(read, path, [text.encode()])) == [expected]
    entries = (lambda result: result.items()) if isinstance(expected, dict) else enumerate
    for result in iter_accepted_results(
        read, path, [*iter_truncations(text.encode()), *iter_bit_flips(text.encode())]
    ):
        # A lost row moves those after it, but then the labels no longer match the frames.
        if len(result) == len(expected):
            assert len(set(entries(result)) - set(entries(expected))) <= 1


def iter_json_mutations(stored, seed=0):
    """Yield copies of JSON data with one value removed, or replaced by one of another type."""
    rng = np.random.default_rng(seed)
    for _ in range(2 * TRIAL_COUNT):
        node = root = json.loads(json.dumps(stored))
        while True:
            key = (
                list(node)[rng.integers(len(node))]
                if isinstance(node, dict)
                else rng.integers(len(node))
            )
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
                break
            node = node[key]
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = [None, "x", -1, 10**9, 0.5, [], {}][rng.integers(7)]
        yield root


def test_corrupt_cv_definition_evaluates_or_raises_value_error():
    alanine = ocx.alanine_dipeptide()
    formula = json.loads((TESTS / "explain/formula_cv_v1.json").read_text())
    distance = ocx.DistancesCV("r", alanine.topology, [(0, 1), (4, 8)]).to_dict()
    for kind, stored in [(ocx.FormulaCV, formula), (ocx.DistancesCV, distance)]:
        text = stored["definition"]
        changed = [*map(json.dumps, iter_json_mutations(json.loads(text)))]
        changed += [
            c.decode("latin-1")
            for c in (*iter_truncations(text.encode()), *iter_bit_flips(text.encode()))
        ]
        shapes = []
        for definition in changed:
            with suppress(ValueError):
                cv = kind.from_dict(stored | {"definition": definition})
                shapes.append(cv.compute(alanine.snapshot).shape == (1, len(cv.columns)))
        assert all(shapes)
        assert 0 < len(shapes) < len(changed) / 2


def test_random_selection_returns_atoms_or_raises_value_error():
    topology, rng = villin().topology.subset(range(60)), np.random.default_rng(0)
    words = "name resid mass water to and not ( ) < =~ ' CA A: 1 3-5 , - 2.5 '[' ² é".split()  # noqa: SIM905
    selections = [" ".join(rng.choice(words, rng.integers(5))) for _ in range(4 * TRIAL_COUNT)]
    for text in [*selections, "name > 3", "name =~ '['"]:
        with suppress(ValueError):
            assert set(select_residues(topology, text)) <= set(range(60))
        with suppress(ValueError):
            site = select_site(topology, text)
            assert site == text or isinstance(site, int)
    for first, last in np.sort(rng.integers(2, 5, (5, 2))):
        expected = topology.select(f"resSeq {first} to {last}").tolist()
        assert select_residues(topology, f"A:{first} – {last}") == expected
