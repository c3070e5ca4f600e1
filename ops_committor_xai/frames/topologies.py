"""Reconstruction of MDTraj topologies from OPS's stored representation."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

import mdtraj as md


def build_topology_from_dict(stored: Mapping[str, Any]) -> md.Topology:
    """Invert ``MDTrajTopology.to_dict``. OPS's ``from_dict`` is quadratic in the residue count."""
    fields, topology = stored["mdtraj"], md.Topology()
    rows = (dict(zip(fields["atom_columns"], row, strict=True)) for row in fields["atoms"])
    for _, chain_rows in groupby(rows, itemgetter("chainID")):
        chain = topology.add_chain()
        for (name, number, segment), residue_rows in groupby(chain_rows, _get_residue_key):
            residue = topology.add_residue(name, chain, number, segment)
            for row in residue_rows:
                element = md.element.get_by_symbol(row["element"] or "VS")
                topology.add_atom(row["name"], element, residue, serial=row["serial"])
    for first, second, *_ in fields["bonds"]:
        topology.add_bond(topology.atom(int(first)), topology.atom(int(second)))
    return topology


def _get_residue_key(row: Mapping[str, Any]) -> tuple[str, int, str]:
    return row["resName"], row["resSeq"], row.get("segmentID", "")
