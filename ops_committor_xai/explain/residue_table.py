"""Residue annotations: chain, helix or domain, and Ballesteros–Weinstein number."""

from __future__ import annotations

from collections.abc import Mapping

import mdtraj as md
import numpy as np
import pandas as pd

from ops_committor_xai.frames.composition import TopologyLike, as_topology
from ops_committor_xai.frames.frames import FramesLike, as_frames, is_frames
from ops_committor_xai.frames.labels import Labels
from ops_committor_xai.frames.residue_ranges import select_residues
from ops_committor_xai.io.tables.cells import read_dataframe
from ops_committor_xai.io.tables.layout import normalize_column_name
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import FilePath

OTHER = "other"
"""The region label of residues outside all named regions."""

_MIN_IDENTITY = 0.8
_GPCRDB_COLUMNS = {
    "residue": ("aaresseq", "residue"),
    "segment": ("proteinsegment", "segment"),
    # Prefer the text form (3.50x50), because spreadsheets shorten the number 3.50 to 3.5.
    "bw": ("displaygenericnumber", "bw"),
}


def residue_table(
    structure: FramesLike | TopologyLike,
    *,
    gpcrdb: FilePath | None = None,
    regions: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Tabulate the residues of the solute, indexed by their group names in explanations.

    Parameters
    ----------
    structure : FramesLike or TopologyLike
        The molecule. For frames without `gpcrdb` or `regions`, the regions are the helices that
        DSSP finds in the first frame.
    gpcrdb : path, optional
        GPCRdb's residue table of a receptor. It applies to each chain with at least 80% sequence
        identity.
    regions : dict, optional
        Region names with residue numbers (``"30-59"``, ``"1-29, 60-121"``, ``"D:267-298"``) or
        MDTraj selections. They take precedence over GPCRdb's segments.

    Returns
    -------
    DataFrame
        ``chain``, ``name``, ``number``, ``region`` and the Ballesteros–Weinstein number ``bw``.

    Raises
    ------
    IncompatibleDataError
        If no chain matches the sequence in `gpcrdb`.
    ValueError
        If `gpcrdb` is malformed, or a region selects no residue.

    Examples
    --------
    >>> residues = ocx.residue_table(structure, regions={"lid": "122-159"})
    """
    frame = as_frames(structure)[:1] if is_frames(structure) else None
    topology = as_topology(structure if frame is None else frame.topology)
    labels = Labels(topology)
    residues = [topology.residue(index) for index in labels.chains]
    table = pd.DataFrame(
        [(labels.chains[r.index], r.name, r.resSeq, OTHER, "") for r in residues],
        pd.Index([labels.get_residue_label(r, with_chain=True) for r in residues], name="residue"),
        ["chain", "name", "number", "region", "bw"],
    )
    if gpcrdb is not None:
        _assign_receptor_numbers(table, np.array([r.code or "" for r in residues]), gpcrdb)
    elif not regions and frame is not None:
        is_helical = md.compute_dssp(frame.to_mdtraj())[0][list(labels.chains)] == "H"
        _name_helices(table, is_helical)
    for name, text in (regions or {}).items():
        atoms = select_residues(topology, text, f"regions[{name!r}]")
        is_in_region = np.isin(list(labels.chains), [topology.atom(a).residue.index for a in atoms])
        table.loc[is_in_region, "region"] = name
    return table


def read_gpcrdb(path: FilePath) -> pd.DataFrame:
    """Read the one-letter ``code``, ``segment`` and ``bw`` number, indexed by residue number."""
    cells = read_dataframe(path, text=True, known_names=_GPCRDB_COLUMNS["residue"])
    keys = {normalize_column_name(name): name for name in cells}
    columns = {}
    for role, names in _GPCRDB_COLUMNS.items():
        if not (name := next((keys[key] for key in names if key in keys), None)):
            raise ValueError(
                f"{path} has no column for the {role}. A GPCRdb table needs AAresSeq (such as "
                f"R131), protein_segment, and BW or display_generic_number; it has {list(cells)}."
            )
        columns[role] = cells[name]
    parts = columns["residue"].str.upper().str.extract(r"^([A-Z])\s*(\d+)$")
    if len(invalid_lines := parts.index[parts[0].isna() | parts[1].duplicated()]):
        raise ValueError(
            f"Line {invalid_lines[0]} of {path} has the residue "
            f"{columns['residue'][invalid_lines[0]]!r}. Write each residue once, as its one-letter "
            "code and its number, such as R131."
        )
    generic = columns["bw"].str.extract(r"^(\d+)[.,](\d+)")
    bw = (generic[0] + "." + generic[1].str.ljust(2, "0")).fillna("")
    table = pd.DataFrame({"code": parts[0], "segment": columns["segment"], "bw": bw})
    return table.set_index(pd.Index(parts[1].astype(int), name="number"))


def _assign_receptor_numbers(table: pd.DataFrame, codes: np.ndarray, path: FilePath) -> None:
    receptor_table = read_gpcrdb(path).reindex(table["number"]).set_index(table.index)
    is_listed = receptor_table["code"].notna() & (codes != "")
    identity = (
        (receptor_table["code"] == codes)[is_listed].groupby(table["chain"][is_listed]).mean()
    )
    receptors = identity.index[identity >= _MIN_IDENTITY]
    if not len(receptors):
        raise IncompatibleDataError(
            f"No chain matches the sequence in gpcrdb={str(path)!r} (--gpcrdb): the highest "
            f"sequence identity is {identity.max():.0%}. Check that the table belongs to this "
            "receptor, and that the structure has UniProt numbering."
        )
    is_receptor = is_listed & table["chain"].isin(receptors)
    table.loc[is_receptor, "region"] = receptor_table["segment"][is_receptor].replace("", OTHER)
    table.loc[is_receptor, "bw"] = receptor_table["bw"][is_receptor]


def _name_helices(table: pd.DataFrame, is_helical: np.ndarray) -> None:
    runs = (~is_helical | (table["chain"] != table["chain"].shift())).cumsum()
    for _, helix in table[is_helical].groupby(runs[is_helical]):
        first, last = helix["number"].iloc[[0, -1]]
        table.loc[helix.index, "region"] = f"helix {helix['chain'].iloc[0]}:{first}-{last}"
