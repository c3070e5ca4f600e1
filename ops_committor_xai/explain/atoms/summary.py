"""The gradient of q, summed by solute atom, by internal coordinate and by water."""

from __future__ import annotations

from dataclasses import dataclass

import mdtraj as md
import numpy as np
import pandas as pd

from ops_committor_xai.explain.atoms.internal_coordinates import tabulate_internal_coordinates
from ops_committor_xai.explain.atoms.waters import MOTIONS, tabulate_waters
from ops_committor_xai.frames.composition import find_ions, find_solute
from ops_committor_xai.frames.frames import Frames, FramesLike, as_frames
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.model import Model
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import InsufficientDataError, UnsupportedSourceError

MIN_FRAMES = 10
_MAX_INTERNAL_ATOMS = 60
_MAX_NAMED = 3
_MIN_NAMED_FRACTION = 0.05
_MOTION_NAMES = dict(
    zip(
        MOTIONS,
        ["motion toward or away from the solute", "sideways motion", "rotation"],
        strict=True,
    )
)


@dataclass(frozen=True, eq=False, repr=False)
class AtomSummary(DisplayMixin):
    """Which motions change q, as `Explainer.summarize_atoms` returns it.

    Each table is in descending order of ``fraction``.

    Attributes
    ----------
    atoms : DataFrame
        For each solute atom and ion, its ``index``, the RMS ``attribution`` in 1/nm, and its
        ``fraction`` of the squared gradient.
    internal_coordinates : DataFrame
        For each distance, angle and dihedral s of the solute, its ``kind``, the mean ``slope``
        ∂q/∂s, the RMS ``effect`` on q of one standard deviation, and its ``fraction`` of the
        squared effects. A large solute is limited to the 60 atoms of highest attribution.
    waters : DataFrame
        For each ``role`` and each ``rank`` by distance within it, of which 12 stands for all
        later ones: the mean number of such waters (``occupancy``), their ``distance`` from the
        solute in nm, and their ``fraction`` of the squared gradient. ``radial``, ``tangential``
        and ``rotation`` divide that among the motions of a rigid water.
    is_difference : bool
        Whether the gradient is the part that a reference model lacks.
    """

    atoms: pd.DataFrame
    internal_coordinates: pd.DataFrame
    waters: pd.DataFrame
    is_difference: bool = False

    @property
    def roles(self) -> pd.DataFrame:
        """The table ``waters``, summed over the ranks."""
        weighted = self.waters[MOTIONS].mul(self.waters["fraction"], axis=0)
        table = self.waters[["occupancy", "fraction"]].join(weighted).groupby("role").sum()
        table[MOTIONS] = table[MOTIONS].div(table["fraction"], axis=0)
        return table.sort_values("fraction", ascending=False)

    @property
    def finding(self) -> str:
        """The leading atoms, internal coordinates and waters, in a few sentences."""
        subject = "that the reference model lacks" if self.is_difference else "of q"
        sentences = [
            f"The solute carries {self.atoms['fraction'].sum():.0%} of the squared gradient "
            f"{subject}, led by {_format_fractions(self.atoms)}."
        ]
        if len(self.internal_coordinates) > 1:
            leading = _format_fractions(self.internal_coordinates)
            sentences.append(f"Of its internal motions, {leading} matter most.")
        roles = self.roles.head(_MAX_NAMED)
        for role, row in roles[roles["fraction"] >= _MIN_NAMED_FRACTION].iterrows():
            sentences.append(
                f"Waters with the role '{role}' ({row['occupancy']:.1f} per frame) carry "
                f"{row['fraction']:.0%}, mostly by their {_MOTION_NAMES[row[MOTIONS].idxmax()]}."
            )
        return " ".join(sentences)

    def _get_display_parts(self) -> list[str | pd.DataFrame]:
        tables = self.atoms, self.internal_coordinates, self.roles
        return [self.finding, *(table.head(8) for table in tables if len(table))]


def compute_model_gradient(model: Model, frames: FramesLike, state: str | None) -> np.ndarray:
    """Compute ∂q/∂x, or raise if ``model`` is not a committor model."""
    if not isinstance(model, CommittorModel):
        raise TypeError(
            f"Attributions to atoms require a CommittorModel, got {type(model).__name__}. Use "
            "atom_importance for this model."
        )
    return model.compute_gradient(frames, state=state)


def summarize_atoms(
    model: Model, frames: FramesLike, reference: Model | None, state: str | None
) -> AtomSummary:
    """Summarize the gradient of ``model``, without its projection on that of ``reference``."""
    frames = as_frames(frames)
    _check_frames(frames)
    frames = frames.replace(xyz=frames.xyz)  # Reads frames that are on disk, once.
    gradient = compute_model_gradient(model, frames, state)
    if reference is not None:
        known = compute_model_gradient(reference, frames, state)
        gradient = gradient - known * (gradient * known).sum() / ((known**2).sum() or 1.0)

    topology, squares = frames.topology, (gradient**2).sum(axis=2).mean(axis=0)
    feature_atoms = {atom for column in model.columns for atom in column.atoms}
    solute = sorted({*find_solute(topology), *feature_atoms.intersection(find_ions(topology))})
    labels = Labels(topology)
    atoms = pd.DataFrame(
        {
            "index": solute,
            "attribution": np.sqrt(squares[solute]),
            "fraction": squares[solute] / (squares.sum() or 1.0),
        },
        pd.Index(map(labels.get_atom_label, solute), name="atom"),
    ).sort_values("fraction", ascending=False)
    leading_atoms = sorted(atoms["index"].head(_MAX_INTERNAL_ATOMS))
    return AtomSummary(
        atoms,
        tabulate_internal_coordinates(frames, gradient, leading_atoms),
        tabulate_waters(frames, gradient, leading_atoms),
        reference is not None,
    )


def _check_frames(frames: Frames) -> None:
    if not isinstance(frames.topology, md.Topology):
        raise UnsupportedSourceError(
            "frames has no molecular topology to sum over. Use model.compute_gradient(frames)."
        )
    if len(frames) < MIN_FRAMES:
        raise InsufficientDataError(
            f"frames has {len(frames)} frames, but at least {MIN_FRAMES} are needed to measure how "
            "much each coordinate varies. For fewer, use attribute_atoms."
        )


def _format_fractions(table: pd.DataFrame) -> str:
    fractions = table["fraction"].head(_MAX_NAMED)
    return ", ".join(f"{name} ({fraction:.0%})" for name, fraction in fractions.items())
