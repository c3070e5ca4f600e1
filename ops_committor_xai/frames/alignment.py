"""Corresponding residues and ions of two topologies, by sequence alignment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import mdtraj as md
import numpy as np
from mdtraj.core.topology import Residue

from ops_committor_xai.frames.composition import find_ions, is_water
from ops_committor_xai.frames.labels import Labels

# Two gaps cost more than a substitution, so that a point mutation stays aligned.
_MATCH_SCORE, _MISMATCH_SCORE, _GAP_SCORE = 3, -1, -2


def align_sequences(first: Sequence[str], second: Sequence[str]) -> list[tuple[int, int]]:
    """Return the index pairs of an optimal global (Needleman-Wunsch) alignment."""
    is_match = np.array(first, dtype=str)[:, None] == np.array(second, dtype=str)
    gaps = _GAP_SCORE * np.arange(len(second) + 1)
    scores = np.empty((len(first) + 1, len(second) + 1), dtype=np.int32)
    scores[0] = gaps
    for i, row_matches in enumerate(is_match):
        row = scores[i] + _GAP_SCORE
        diagonal = scores[i, :-1] + np.where(row_matches, _MATCH_SCORE, _MISMATCH_SCORE)
        row[1:] = np.maximum(row[1:], diagonal)
        # With a linear gap cost, the best run of gaps along a row is a running maximum.
        scores[i + 1] = np.maximum.accumulate(row - gaps) + gaps
    pairs, i, j = [], len(first), len(second)
    while i and j:
        score = _MATCH_SCORE if is_match[i - 1, j - 1] else _MISMATCH_SCORE
        if scores[i, j] == scores[i - 1, j - 1] + score:
            i, j = i - 1, j - 1
            pairs.append((i, j))
        elif scores[i, j] == scores[i - 1, j] + _GAP_SCORE:
            i -= 1
        else:
            j -= 1
    return pairs[::-1]


def align_labels(topology: md.Topology, reference: md.Topology) -> dict[str, str | None]:
    """Map each label of a solute residue or an ion to that in ``reference``, or to None."""
    mapping: dict[str, str | None] = {}
    for items, reference_items in zip(
        _iter_sequences(topology), _iter_sequences(reference), strict=True
    ):
        names, reference_names = ([item[0] for item in part] for part in (items, reference_items))
        matches = dict(align_sequences(names, reference_names))
        for index, (_, labels) in enumerate(items):
            for form, label in enumerate(labels):
                mapping[label] = (
                    reference_items[matches[index]][1][form] if index in matches else None
                )
    return mapping


def _iter_sequences(topology: md.Topology) -> Iterator[list[tuple[str, tuple[str, ...]]]]:
    """Yield the solute residues and then the ions, each with its name and its forms of label."""
    labels, ions = Labels(topology), find_ions(topology)

    def get_labels(residue: Residue) -> tuple[str, ...]:
        return tuple(labels.get_residue_label(residue, with_chain=form) for form in (True, False))

    yield [
        (residue.name, get_labels(residue))
        for residue in topology.residues
        if not is_water(residue) and residue.atom(0).index not in ions
    ]
    yield [(element, (labels.get_atom_label(index),)) for index, element in ions.items()]
