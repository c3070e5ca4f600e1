"""Comparison of the feature selections of several models."""

from __future__ import annotations

from collections.abc import Mapping

from ops_committor_xai.explain.explainer import Explainer, StateLike
from ops_committor_xai.explain.grouping import Level
from ops_committor_xai.explain.selection_overlap import Consensus


def consensus(
    explainers: Mapping[str, Explainer],
    method: str = "shap",
    *,
    by: Level = "cluster",
    state: StateLike = None,
) -> Consensus:
    """Compare the features that several models select.

    Parameters
    ----------
    explainers : dict of Explainer
        One explainer for each model, by name.
    method : {"shap", "lime", "lrp", "saliency"}
        Attribution method.
    by : str or dict
        What counts as one feature. See `Explainer`. The clusters are those of the first explainer,
        so models that rely on different members of a cluster still agree.
    state : str or int, optional
        Name or index of the state to explain. By default B, or every state if the model has several
        outputs.

    Returns
    -------
    Consensus
        The selection of each model, and their overlap.

    Raises
    ------
    ValueError
        If there are fewer than two explainers.

    Examples
    --------
    >>> overlap = ocx.consensus({"default": explainer, "linear": linear_explainer})
    >>> ax = ocx.plot_consensus(overlap)
    """
    if not isinstance(explainers, Mapping) or len(explainers) < 2:
        raise ValueError(
            "explainers must be a mapping of two or more names to Explainer objects, such as "
            "dict(linear=first, review=second)."
        )
    levels = dict.fromkeys(explainers, by)
    if by == "cluster":
        cluster = next(iter(explainers.values())).importances.cluster_of_family
        levels = {
            name: {c.group: cluster.get(c.family, c.family) for c in explainer.model.columns}
            for name, explainer in explainers.items()
        }
    return Consensus.from_selections(
        {
            name: explainer.selection(method, by=levels[name], state=state)
            for name, explainer in explainers.items()
        }
    )
