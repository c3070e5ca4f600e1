import errno
import json
from pathlib import Path

import numpy as np
import pytest

from ops_committor_xai import read_shots
from ops_committor_xai.io.shot_file import MAGIC, SHOT, read_shot_file
from ops_committor_xai.utils.journal import Journal, read_records

VERSION_1 = Path(__file__).with_name("version_1.shots")


def test_read_shots_reads_version_1():
    shots = read_shots(VERSION_1)
    assert shots.state_names == ("A", "B")
    assert shots.counts.tolist() == [[2, 3], [2, 3]]
    assert shots.pairs.sum(axis=(1, 2)).tolist() == [1, 1]
    assert [residue.name for residue in shots.topology.residues] == ["ACE", "ALA", "NME"]
    assert shots.coordinates[0, 0].tolist() == pytest.approx([0.2349, 0.7669, 0.1321], abs=1e-4)
    assert shots.table.length.sum() == 60


def test_read_shots_reads_version_2():
    shots = read_shots(VERSION_1.with_name("version_2.shots"))
    assert shots.counts.tolist() == [[26, 14], [10, 30]]
    assert shots.table.length.sum() == 505
    assert shots.dynamics.temperature == 1
    assert np.bincount(shots.state_labels).tolist() == [16, 21]
    np.testing.assert_array_equal(shots.state_frames.xyz[:, 0, 0] > 0, shots.state_labels)


def test_journal_resumes_after_truncation_at_any_offset(tmp_path):
    path, payloads = tmp_path / "log", [b"first", b"", b"third" * 3]
    journal = Journal(path, MAGIC)
    for payload in payloads:
        journal.append(b"DATA", payload)
    journal.close()
    content, ends = path.read_bytes(), np.cumsum([20 + len(payload) for payload in payloads]) + 8
    for truncated_size in range(len(content) + 1):
        for zeros in (b"", bytes(40))[: 1 + (truncated_size >= len(MAGIC))]:
            path.write_bytes(content[:truncated_size] + zeros)
            journal = Journal(path, MAGIC)
            journal.append(b"DATA", b"more")
            journal.close()
            read_payloads = [bytes(payload) for _, payload in read_records(path, MAGIC)]
            assert read_payloads == [*payloads[: (ends <= truncated_size).sum()], b"more"]


def test_journal_rejects_and_preserves_corrupt_file(tmp_path):
    path, content = tmp_path / "a.shots", VERSION_1.read_bytes()
    for offset in np.random.default_rng(0).integers(len(content) - 1, size=200):
        damaged = content[:offset] + bytes([content[offset] ^ 0x10]) + content[offset + 1 :]
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"is damaged|not a file of this kind"):
            Journal(path, MAGIC)
        assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("changes", "shot", "message"),
    [
        ({"version": 3}, {}, "Upgrade"),
        ({"shape": [10**9, 3]}, {}, "the limit is"),
        ({"shape": [23, 3]}, {}, "cannot be read as a shot file"),
        ({"state_names": None}, {}, "cannot be read as a shot file"),
        ({}, {"configuration": 2}, "has no configuration"),
        ({}, {"outcome": 2}, "unknown outcome"),
    ],
)
def test_read_shot_file_rejects_inconsistent_records(tmp_path, changes, shot, message):
    (_, header), *records = read_records(VERSION_1, MAGIC)
    journal = Journal(tmp_path / "a.shots", MAGIC)
    journal.append(b"HEAD", json.dumps(json.loads(bytes(header)) | changes).encode())
    for kind, payload in records:
        journal.append(kind, bytes(payload))
    journal.append(b"SHOT", np.array([tuple(shot.get(f, 0) for f in SHOT.names)], SHOT).tobytes())
    journal.close()
    with pytest.raises(ValueError, match=message):
        read_shot_file(tmp_path / "a.shots")


def test_journal_works_without_file_locks(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    journal = Journal(tmp_path / "lustre.shots", MAGIC)
    journal.append(b"MARK", b"{}")
    journal.close()
    assert [kind for kind, _ in read_records(journal.path, MAGIC)] == [b"MARK"]


def test_read_shots_expands_home_directory(monkeypatch):
    monkeypatch.setenv("HOME", str(Path(__file__).parent))
    assert len(read_shots("~/version_1.shots")) == len(read_shot_file("~/version_1.shots")) > 0
