"""The transition-state ensemble: the frames where the learned q is near 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.frames.composition import TopologyLike
from ops_committor_xai.frames.frames import Frames
from ops_committor_xai.io.source_types import Source, SourceOptions
from ops_committor_xai.io.sources import SourceLike, read_shots, resolve_sources
from ops_committor_xai.io.structure_files import prepare_for_viewing, save_trajectory
from ops_committor_xai.models.committor.histogram import BARRIER_HALF_WIDTH
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError
from ops_committor_xai.utils.types import FilePath

_SUFFIXES_WITH_TOPOLOGY = (".pdb", ".gro", ".h5")


@dataclass(frozen=True, eq=False, repr=False)
class TransitionStateEnsemble(DisplayMixin):
    """Frames with a predicted committor near one half, in the order of their source.

    Attributes
    ----------
    frames : Frames
        The unmodified configurations, which can serve as shooting points.
    table : DataFrame
        One row per frame, with the model's prediction and the ``frame`` index in the source. Frames
        of paths also have their ``path`` and its Monte Carlo ``weight``, and shooting points have
        their counts. For a list of sources other than shots, ``source`` is the index in that list.
    """

    frames: Frames
    table: pd.DataFrame

    def __len__(self) -> int:
        return len(self.frames)

    def _get_display_parts(self) -> list[str]:
        return [f"<TransitionStateEnsemble: {len(self):,} frames of {self.frames.n_atoms} atoms>"]

    def save(self, path: FilePath, align: str | None = None) -> list[Path]:
        """Write the frames as a trajectory for a molecular viewer.

        Parameters
        ----------
        path : path
            The output file, in any format that MDTraj writes. A format without a topology, such as
            ``.dcd`` or ``.xtc``, is accompanied by a ``.topology.pdb`` file. Frames of the toy
            engine are saved as one atom at their first three coordinates.
        align : str, optional
            An MDTraj selection on which to superpose the frames. By default the solute, if any.

        Returns
        -------
        list of Path
            The files that were written.
        """
        path, trajectory = Path(path), prepare_for_viewing(self.frames, align)
        files = {path: trajectory}
        if path.suffix.lower() not in _SUFFIXES_WITH_TOPOLOGY:
            files[path.with_suffix(".topology.pdb")] = trajectory[0]
        for target, content in files.items():
            save_trajectory(content, target)
        return list(files)


def transition_states(
    model: CommittorModel,
    source: SourceLike,
    states: StatesLike | None = None,
    trust: bool = False,
    *,
    width: float = BARRIER_HALF_WIDTH,
    top: TopologyLike | None = None,
) -> TransitionStateEnsemble:
    """Select the frames of ``source`` with ``|q|`` below ``width``.

    With more than two states, q is that of the most probable state against all others. Frames
    outside the training domain are excluded, since their q is an extrapolation.

    Parameters
    ----------
    model : CommittorModel
        A model that computes its features from frames.
    source : SourceLike
        An OPS file, a shot file or `Shots`, whose shooting points are searched; the result of
        `read_paths`, for every frame of every transition path; frames or a trajectory file; or a
        list of them.
    states, trust
        As in `read_shots`.
    width : float
        The exclusive upper bound on ``|q|``.
    top : path or topology, optional
        The topology of trajectory files that store none.

    Returns
    -------
    TransitionStateEnsemble

    Raises
    ------
    InsufficientDataError
        If no frame qualifies.
    UnsupportedSourceError
        If a source has no coordinates.

    Examples
    --------
    >>> ensemble = ocx.transition_states(model, ocx.read_paths("tps.nc"))
    >>> files = ensemble.save("transition_states.pdb")
    """
    sources = resolve_sources(source, SourceOptions(states, trust, top, progress=False))
    selected_frames, tables, min_abs_q = [], [], np.inf
    for frames, table in _iter_candidates(sources):
        x = model.compute_inputs(frames)
        abs_q = np.abs(model.q(x).reshape(len(x), -1).max(axis=1))
        min_abs_q = min(min_abs_q, abs_q.min(initial=np.inf))
        rows = np.flatnonzero(abs_q < width)
        rows = rows[~model.is_novel(x[rows])]
        if len(rows):
            selected_frames.append(frames[rows])
            tables.append(table.iloc[rows])
    if not selected_frames:
        raise InsufficientDataError(
            f"No frame within the training domain has |q| < width={width}. The minimum over all "
            f"frames is {min_abs_q:.2f}. Raise width=, or pass frames that cross the barrier."
        )
    frames = Frames.concatenate(selected_frames)
    prediction = model.predict(frames).drop(columns="novel")
    return TransitionStateEnsemble(frames, prediction.join(pd.concat(tables, ignore_index=True)))


def _iter_candidates(sources: list[Source]) -> Iterator[tuple[Frames, pd.DataFrame]]:
    """Yield chunks of frames, each with a table of their locations in the sources."""
    source = sources[0]
    if all(item.has_shots for item in sources):
        shots = read_shots(sources)
        table = pd.DataFrame(shots.counts, columns=[f"n_{name}" for name in shots.state_names])
        yield shots.frames, table.rename_axis("frame").reset_index()
    elif len(sources) > 1:
        for index, source in enumerate(sources):
            for frames, table in _iter_candidates([source]):
                yield frames, table.assign(source=index)
    elif source.has_transition_paths:
        for frames, path_id, weight in source.iter_transition_paths():
            columns = {"frame": range(len(frames)), "path": path_id, "weight": weight}
            yield frames, pd.DataFrame(columns)
    else:
        stop = 0
        for chunk in source.iter_frames():
            start, stop = stop, stop + len(chunk.frames)
            yield chunk.frames, pd.DataFrame({"frame": range(start, stop)})
