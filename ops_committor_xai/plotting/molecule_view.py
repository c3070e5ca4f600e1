"""An offline 3-D view, drawn by the 3Dmol.js that the chemiscope package installs."""

from __future__ import annotations

import base64
import gzip
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import mdtraj as md
import numpy as np
import pandas as pd

from ops_committor_xai.io.structure_files import save_trajectory
from ops_committor_xai.plotting import style
from ops_committor_xai.utils.csv_files import write_csv
from ops_committor_xai.utils.file_sets import FileWriter

_VIEWER_SCRIPT = "chemiscope/sphinx/static/chemiscope.min.js"
_HEIGHT_PIXELS = 720
_MAX_B_FACTOR = 99.0  # MDTraj writes B-factors below 100 only.


@dataclass(frozen=True, eq=False, repr=False)
class MoleculeView:
    """Transition states and a path in 3-D, as `Analysis.build_view` returns them.

    A notebook displays it as an interactive view that needs no network or extension.

    Attributes
    ----------
    trajectory : mdtraj.Trajectory
        All frames of the view, with all atoms, made whole and superposed.
    table : DataFrame
        For each frame, its ``scene``, its ``frame`` index in its source, its ``q``, the ``states``
        that q separates, and whether it ``is_transition_state``.
    atom_importance : ndarray, shape (n_atoms,)
        The importance that colors each atom, relative to the largest.
    caption : str
        What the colors and the waters mean.
    payload : dict
        The JSON data that the page draws.
    """

    trajectory: md.Trajectory
    table: pd.DataFrame
    atom_importance: np.ndarray
    caption: str
    payload: Mapping[str, Any]

    def to_html(self) -> str:
        """Render a complete HTML document that embeds the viewer's script.

        Returns
        -------
        str
            The document, which loads nothing from a network.
        """
        source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
        return jinja2.Template(source, autoescape=True).render(
            payload=self.payload,
            script=_read_compressed_script(),
            feature_colors=(style.BLUE, style.GREEN, style.PURPLE),
        )

    def create_file_writers(self) -> dict[str, FileWriter]:
        """Map the name of each structure file to a function that writes it to a path.

        Returns
        -------
        dict
            ``importance.pdb``, ``transition_states.pdb``, ``path.dcd`` and ``structures.csv``.
        """
        b_factors = _MAX_B_FACTOR * self.atom_importance
        is_barrier = self.table["is_transition_state"].to_numpy()
        table = self.table.drop(columns="is_transition_state").assign(
            file=np.where(is_barrier, "transition_states.pdb", "path.dcd")
        )
        table["index_in_file"] = table.groupby("file").cumcount()

        def create_writer(rows: np.ndarray, **options: Any) -> FileWriter:
            return lambda path: save_trajectory(self.trajectory[rows], path, **options)

        writers = {
            "importance.pdb": create_writer(np.array([0]), bfactors=b_factors),
            "path.dcd": create_writer(np.flatnonzero(~is_barrier)),
            "structures.csv": lambda path: write_csv(table, path, index=False),
        }
        if is_barrier.any():
            rows = np.flatnonzero(is_barrier)
            writers["transition_states.pdb"] = create_writer(rows, bfactors=b_factors)
        return writers

    def __repr__(self) -> str:
        counts = self.table.groupby("scene", sort=False).size()
        return f"<MoleculeView: {'; '.join(f'{name} ({n})' for name, n in counts.items())}>"

    def _repr_html_(self) -> str:
        # The frame isolates the viewer's global names and styles from the surrounding page.
        return (
            f'<iframe title="3-D view of the molecule" sandbox="allow-scripts" style="width: 100%; '
            f'height: {_HEIGHT_PIXELS}px; border: 0" srcdoc="{escape(self.to_html())}"></iframe>'
        )


@cache
def _read_compressed_script() -> str:
    """Read the installed script without importing chemiscope, which imports its widgets."""
    path = Path(str(metadata.distribution("chemiscope").locate_file(_VIEWER_SCRIPT)))
    return base64.b64encode(gzip.compress(path.read_bytes(), 6, mtime=0)).decode()
