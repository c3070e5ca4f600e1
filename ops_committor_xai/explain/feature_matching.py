"""Translating one model's feature names into those of a reference model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

import mdtraj as md

from ops_committor_xai.frames.alignment import align_labels

type Translator = Callable[[str], str]

_LABEL_START, _LABEL_END = r"(?<![A-Za-z0-9])", r"(?![A-Za-z0-9#])"
_RESIDUE_LABEL = re.compile(rf"{_LABEL_START}((?:[A-Za-z]:)?)[A-Z]{{3}}(\d+){_LABEL_END}")


def match_by_name(names: Iterable[str], reference_names: Iterable[str]) -> Translator:
    """Keep the names, except that a substituted residue gets the reference's label."""
    own, reference = _find_residue_labels(names), _find_residue_labels(reference_names)
    return _build_translator(
        {
            label: reference[position][0]
            for position, (label, *others) in own.items()
            if not others and len(reference.get(position, ())) == 1
        }
    )


def match_by_alignment(topology: md.Topology, reference: md.Topology, name: str) -> Translator:
    """Replace each residue or ion by the aligned one. An inserted one is qualified by ``name``."""
    labels = align_labels(topology, reference)
    return _build_translator({key: label or f"{key} of {name}" for key, label in labels.items()})


def _find_residue_labels(names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    """Group the residue labels in ``names`` by chain and residue number."""
    positions = {
        match[0]: match.groups() for name in names for match in _RESIDUE_LABEL.finditer(name)
    }
    labels: dict[tuple[str, ...], list[str]] = {}
    for label, position in positions.items():
        labels.setdefault(position, []).append(label)
    return labels


def _build_translator(labels: Mapping[str, str]) -> Translator:
    if not labels:
        return str
    alternatives = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    pattern = re.compile(f"{_LABEL_START}(?:{alternatives}){_LABEL_END}")
    return lambda name: pattern.sub(lambda match: labels[match[0]], name)
