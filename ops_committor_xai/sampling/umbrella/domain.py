"""Umbrella windows that leave the training domain of a committor model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ops_committor_xai.data.path_frames import PathFrames
from ops_committor_xai.data.umbrella_samples import UmbrellaSamples, select_evenly_spaced
from ops_committor_xai.io.umbrella_file import read_umbrella
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.text_formatting import format_list
from ops_committor_xai.utils.types import FilePath

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel

_MAX_NOVEL_FRACTION = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class DomainCheck(DisplayMixin):
    """The umbrella samples on which a model extrapolates. `check_domain` returns it.

    Attributes
    ----------
    table : DataFrame
        One row per window: its center, and the fraction of its checked samples that are ``novel``.
    frames : PathFrames
        The novel samples, which `CommittorCollector.run` takes as shooting points.
    notes : tuple of str
        A message that names the windows in which more than a tenth of the samples are novel.
    """

    table: pd.DataFrame
    frames: PathFrames
    notes: tuple[str, ...]

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        return [f"<DomainCheck: {len(self.frames):,} novel frames>", self.table, *self.notes]


def check_domain(
    samples: UmbrellaSamples | FilePath, model: CommittorModel, *, max_per_window: int = 50
) -> DomainCheck:
    """Find the umbrella samples that lie outside a model's training domain.

    There q need not be the committor, and windows on it may miss the barrier.

    Parameters
    ----------
    samples : UmbrellaSamples or FilePath
        Umbrella samples or their file.
    model : CommittorModel
        A model that computes its features from frames.
    max_per_window : int
        Number of evenly spaced samples of each window to check.

    Returns
    -------
    DomainCheck
        The fraction of novel samples in each window, and those samples.

    Raises
    ------
    ValueError
        If ``max_per_window`` is less than 1.

    Examples
    --------
    >>> shots += collector.run(ocx.check_domain(samples, model).frames, 2)
    >>> model = ocx.CommittorTrainer(model.features).fit(shots)
    """
    if max_per_window < 1:
        raise ValueError(f"max_per_window must be at least 1, got {max_per_window}.")
    if not isinstance(samples, UmbrellaSamples):
        samples = read_umbrella(samples)
    windows, frames = samples.windows, samples.require_frames()
    window_rows = np.split(np.arange(len(samples)), np.cumsum(samples.counts)[:-1])
    rows = np.concatenate([select_evenly_spaced(part, max_per_window) for part in window_rows])
    is_novel = model.is_novel(frames[rows])
    fractions = np.bincount(samples.window[rows], is_novel) / np.bincount(samples.window[rows])
    notes = []
    if outside := np.flatnonzero(fractions > _MAX_NOVEL_FRACTION).tolist():
        labels = [f"{windows.format_label(window)}, {fractions[window]:.0%}" for window in outside]
        notes.append(
            f"{len(outside)} window(s) have samples outside the model's training domain, where q "
            f"may miss the barrier: {format_list(labels, 5, '; ')}. Shoot from "
            "check_domain(samples, model).frames, and retrain."
        )
    table = pd.DataFrame(windows.centers, columns=windows.names).assign(novel=fractions)
    novel_frames = PathFrames(frames[rows[is_novel]], samples.blocks[rows[is_novel]])
    return DomainCheck(table.rename_axis("window"), novel_frames, tuple(notes))
