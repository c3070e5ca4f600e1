from dataclasses import replace

import numpy as np
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.utils.progress import CommittorWarning
from tests.models.relaxation.saddle import Saddle

SADDLE = Saddle()


def fit_student(shots, teacher, frames=None, features=None, **keywords):
    trainer = ocx.CommittorTrainer(features, teacher=teacher, progress=False, **keywords)
    return trainer.fit(shots, frames=frames)


@pytest.fixture(scope="module")
def teacher():
    return ocx.CommittorTrainer(progress=False).fit(SADDLE.draw_shots(400, 10, 0), validate=False)


def test_soft_labels_on_unshot_frames_reduce_the_error(teacher):
    shots = SADDLE.draw_shots(30, 2, 1)
    student = fit_student(shots, teacher, SADDLE.draw_frames(500, 2))
    plain = ocx.CommittorTrainer(progress=False).fit(shots)
    frames = SADDLE.draw_frames(200, 3)
    errors = [
        np.std(m.committor(frames) - SADDLE.compute_committor(frames)) for m in (student, plain)
    ]
    assert errors[0] < 0.03 < errors[1] and student.n_shots == 60


def test_teachers_training_shots_are_not_held_out(teacher):
    old_shots, new_shots = SADDLE.draw_shots(400, 10, 0), SADDLE.draw_shots(30, 2, 1)
    with pytest.warns(CommittorWarning, match="not validated"):
        assert fit_student(old_shots, teacher).validation is None
    table = new_shots.table.assign(source_path=new_shots.table["source_path"] + 1000)
    student = fit_student([old_shots, replace(new_shots, table=table)], teacher)
    assert student.validation.rows.tolist() == list(range(400, 430))


def test_relaxation_teacher_does_not_see_held_out_shots():
    shots = SADDLE.draw_shots(100, 2, 4)
    first = fit_student(shots, "relaxation", shots.frames, engine=SADDLE.engine)
    is_held_out = shots.table["configuration"].isin(first.validation.rows)
    outcomes = shots.table["outcome"].mask(is_held_out, "A")
    changed = replace(shots, table=shots.table.assign(outcome=outcomes))
    second = fit_student(changed, "relaxation", engine=SADDLE.engine)
    assert first.validation.has_signal and first.preset == "default"
    assert second.validation.q == pytest.approx(first.validation.q, abs=1e-6)


def test_frames_without_teacher_are_refused():
    shots = SADDLE.draw_shots(30, 2, 1)
    with pytest.raises(ValueError, match="teacher="):
        ocx.CommittorTrainer().fit(shots, frames=shots.frames)
