"""The methods paragraph that ends a report, with the references that it cites."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ops_committor_xai.workflows.reports.page import Section

_CITATION = re.compile(r"\[@([a-z]+)\]")
_REFERENCES = {
    "evidence": "D. J. C. MacKay, Neural Comput. 4, 720 (1992).",
    "gromacs": "M. J. Abraham et al., SoftwareX 1–2, 19 (2015).",
    "histogram": "B. Peters, J. Chem. Phys. 125, 241101 (2006).",
    "likelihood": "B. Peters and B. L. Trout, J. Chem. Phys. 125, 054108 (2006).",
    "lime": "M. T. Ribeiro, S. Singh and C. Guestrin, Proc. 22nd ACM SIGKDD, 1135 (2016).",
    "lrp": "S. Bach et al., PLoS ONE 10, e0130140 (2015).",
    "magnesium": "J. Neumann and N. Schwierz, J. Chem. Theory Comput. (2022), "
    "doi:10.1021/acs.jctc.1c00752.",
    "mbar": "M. R. Shirts and J. D. Chodera, J. Chem. Phys. 129, 124105 (2008).",
    "openmm": "P. Eastman et al., J. Phys. Chem. B 128, 109 (2024).",
    "ops": "D. W. H. Swenson, J.-H. Prinz, F. Noé, J. D. Chodera and P. G. Bolhuis, J. Chem. "
    "Theory Comput. 15, 813 (2019).",
    "review": "T. Mori, K. Okazaki, K. Kim and N. Matubayasi, Chem. Phys. Rev. 7, 031303 (2026).",
    "reweighting": "J. Rogal, W. Lechner, J. Juraszek, B. Ensing and P. G. Bolhuis, J. Chem. "
    "Phys. 133, 174109 (2010).",
    "shap": "S. M. Lundberg and S.-I. Lee, Adv. Neural Inf. Process. Syst. 30, 4765 (2017).",
    "tsdar": "B. Liu et al., Nat. Commun. 16, 349 (2025).",
}
_ATTRIBUTION_NAMES = {
    "shap": "Shapley values [@shap]",
    "lime": "LIME [@lime]",
    "lrp": "layer-wise relevance propagation [@lrp]",
    "saliency": "gradient saliency",
}
UMBRELLA_METHOD = "Free energies were computed from umbrella sampling by MBAR [@mbar]."
RANKING_METHOD = "Features were ranked by their mean absolute Shapley value [@shap]."


def describe_attribution_methods(methods: Sequence[str]) -> str:
    """Name the attribution ``methods`` that were compared."""
    *others, last = (_ATTRIBUTION_NAMES[method] for method in methods)
    return f"Attributions were computed by {' and '.join(filter(None, [', '.join(others), last]))}."


def build_methods_section(sentences: Sequence[str], provenance: Mapping[str, Any]) -> Section:
    """Join ``sentences``, and number their citations, such as ``[@shap]``, in order of use."""
    package = f"ops_committor_xai {provenance['versions'].get('ops_committor_xai', '')}".strip()
    software = f"The analysis used {package}, a plugin for OpenPathSampling [@ops]."
    text = " ".join(
        dict.fromkeys([*_describe_dynamics(provenance["dynamics"]), *sentences, software])
    )
    keys = [key for key in dict.fromkeys(_CITATION.findall(text)) if key in _REFERENCES]
    for number, key in enumerate(keys, 1):
        text = text.replace(f"[@{key}]", f"[{number}]")
    references = (f"[{number}] {_REFERENCES[key]}" for number, key in enumerate(keys, 1))
    return Section("Methods and references", text, *references)


def _describe_dynamics(settings: Mapping[str, Any]) -> list[str]:
    if "engine" not in settings:
        return []
    engine = settings["engine"]
    text = (
        f"Trajectories were integrated with {engine} [@{engine.lower()}] ({settings['integrator']})"
    )
    if "temperature (K)" in settings:
        text += f" at {settings['temperature (K)']:g} K"
    if "time step (ps)" in settings:
        text += f", with a time step of {1000 * settings['time step (ps)']:g} fs"
    return [f"{text}."]
