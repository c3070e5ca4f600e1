import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpathsampling as paths
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.models import archive
from ops_committor_xai.models.files import load_model_from_bytes
from tests.models.committor.planted import draw_counts, draw_points, fit_model

VERSION_1_PATH = Path(__file__).with_name("model_v1.ocx")


def edit_model_json(content, change):
    """Return the bytes of a model file after applying `change` to its JSON member."""
    with zipfile.ZipFile(io.BytesIO(content)) as source:
        parts = {name: source.read(name) for name in source.namelist()}
    description = json.loads(parts["model.json"])
    change(description)
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as target:
        for name, data in (parts | {"model.json": json.dumps(description)}).items():
            target.writestr(name, data)
    return result.getvalue()


def test_load_model_restores_saved_model(curved_model, tmp_path):
    curved_model.save(tmp_path / "model")
    loaded, x = ocx.load_model(tmp_path / "model"), 2 * draw_points(50)
    assert loaded.predict(x).equals(curved_model.predict(x))
    assert repr(loaded) == repr(curved_model)
    assert loaded.to_bytes() == curved_model.to_bytes()


def test_load_model_reads_version_1():
    model = ocx.load_model(VERSION_1_PATH)
    assert model.q([[0.5, 1.0]]) == pytest.approx(1.02732, abs=1e-4)
    assert model.validation.has_signal
    assert model.features.names == model.names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=archive.VERSION + 1), "Upgrade"),
        (lambda d: d.update(kind="os.system"), "damaged"),
        (lambda d: d["network"].update(type="eval"), "damaged"),
        (lambda d: d["columns"].pop(), "damaged"),
        (lambda d: d["background"]["__array__"].update(dtype="O"), "damaged"),
        (lambda d: d["background"]["__array__"].update(shape=[10**9, 10**9]), "damaged"),
        (lambda d: d["network"]["parts"][0]["options"].update(in_features=10**12), "damaged"),
    ],
)
def test_load_model_rejects_invalid_json_content(change, message):
    with pytest.raises(ValueError, match=message):
        load_model_from_bytes(edit_model_json(VERSION_1_PATH.read_bytes(), change))


def test_load_model_rejects_corruption_or_returns_same_model():
    content, generator = VERSION_1_PATH.read_bytes(), np.random.default_rng(0)
    expected, n_rejected = load_model_from_bytes(content).q(draw_points(3, 2)), 0
    for offset in [*generator.integers(len(content), size=40), *range(-150, 60, 3)]:
        flipped = bytearray(content)
        flipped[offset] ^= 1 << generator.integers(8)
        for damaged in (bytes(flipped), content[:offset]):
            try:
                np.testing.assert_array_equal(
                    load_model_from_bytes(damaged).q(draw_points(3, 2)), expected
                )
            except ValueError:
                n_rejected += 1
    assert n_rejected > 150


def test_load_model_rejects_oversized_file(monkeypatch):
    monkeypatch.setitem(archive.MAX_BYTES, "arrays.bin", 100)
    with pytest.raises(ValueError, match="over the limit"):
        ocx.load_model(VERSION_1_PATH)


def test_load_model_requires_user_cv(toy, tmp_path):
    user_cv = paths.FunctionCV("mine", lambda snapshot: snapshot.xyz[0][0])
    x = draw_points(100, 1)
    data = ocx.CommittorData(
        x, draw_counts((1 + np.tanh(x[:, 0])) / 2, 3), features=ocx.Features([user_cv])
    )
    model, frames = fit_model(data), toy.build_snapshots(draw_points(5))
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="your own CV 'mine'"):
        ocx.load_model(tmp_path / "model")
    assert (ocx.load_model(tmp_path / "model", [user_cv]).q(frames) == model.q(frames)).all()
    stored = ocx.ModelCV.from_dict(model.to_cv("q").to_dict())
    assert stored.bind([user_cv])(frames[0]) == pytest.approx(model.q(frames)[0])


def test_model_cv_works_in_volumes_interfaces_and_selectors(toy, toy_model):
    q, x = toy_model.to_cv("q"), np.outer(np.linspace(-1.5, 1.5, 7), [1, 0, 0, 0])
    path = paths.Trajectory(toy.build_snapshots(x))
    np.testing.assert_allclose(q(path), x[:, 0], atol=0.1)
    assert [paths.CVDefinedVolume(q, 0.25, np.inf)(s) for s in path] == [False] * 4 + [True] * 3
    assert [v(path[2]) for v in paths.VolumeInterfaceSet(q, -np.inf, [-1.0, 0.0])] == [False, True]
    selector = paths.GaussianBiasSelector(q, alpha=2.0, l_0=0.0)
    assert np.argmax([selector.f(snapshot, path) for snapshot in path]) == 3
    assert toy_model.to_cv("p", "committor")(path[3]) == pytest.approx(0.5, abs=0.03)


def test_model_rejects_frames_without_matching_features(curved_model, toy, toy_model):
    with pytest.raises(ValueError, match="trained on a table"):
        curved_model.to_cv("q")
    with pytest.raises(ValueError, match="trained on a table"):
        curved_model.q(toy.build_snapshots(draw_points(2)))
    with pytest.raises(ValueError, match="4"):
        toy_model.q(toy.build_snapshots(draw_points(2, 3)))


LOAD_CV_SCRIPT = """
import numpy as np, openpathsampling as paths, ops_committor_xai
from openpathsampling.engines import toy
from openpathsampling.experimental.storage import Storage
frame = toy.Snapshot(coordinates=np.array([[0.7, 0, 0, 0]]), velocities=np.zeros((1, 4)))
print(paths.Storage("q.nc", "r").cvs["q"](frame), Storage("q.db", "r").cvs["q"](frame))
"""


def test_model_cv_loads_from_both_storage_formats_in_subprocess(toy, toy_model, tmp_path):
    from openpathsampling.experimental.storage import Storage

    for storage in (
        paths.Storage(str(tmp_path / "q.nc"), "w", template=toy.snapshot),
        Storage(str(tmp_path / "q.db"), "w"),
    ):
        storage.save(toy_model.to_cv("q"))
        storage.close()
    command = [sys.executable, "-c", LOAD_CV_SCRIPT]
    output = subprocess.check_output(command, cwd=tmp_path, text=True).split()[-2:]
    expected = toy_model.q([[0.7, 0, 0, 0]])[0]
    assert list(map(float, output)) == pytest.approx([expected] * 2)
    frame = toy.build_snapshots(np.array([[0.7, 0, 0, 0]]))[0]
    assert ocx.load_cv(tmp_path / "q.nc", "q")(frame) == pytest.approx(expected)
