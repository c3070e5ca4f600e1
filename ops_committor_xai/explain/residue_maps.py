"""Attributions of residues to classes by each method, with totals per helix or domain."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from ops_committor_xai.explain.explainer import Explainer
from ops_committor_xai.explain.selection_overlap import Consensus
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.text_formatting import format_list


@dataclass(frozen=True, eq=False, repr=False)
class ResidueMaps(DisplayMixin):
    """Attributions of residues to classes.

    Attributes
    ----------
    residues : DataFrame
        The rows of ``residue_table`` that the model uses, in the order of the sequence.
    table : DataFrame
        For each ``method``, ``class`` and ``residue``: the ``mean`` attribution to that class
        over the frames of that class, and whether it is ``relevant`` by the interquartile rule.
    regions : DataFrame
        For each helix or domain: its number of ``residues``, its fraction (``share``) of the SHAP
        importance, and for each class the sum of its residues' means.
    """

    residues: pd.DataFrame
    table: pd.DataFrame
    regions: pd.DataFrame

    def get_mean_attributions(self, method: str = "shap") -> pd.DataFrame:
        """Return one method's mean attributions.

        Parameters
        ----------
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.

        Returns
        -------
        DataFrame
            A row for each residue and a column for each class.

        Raises
        ------
        ValueError
            If `method` does not apply to the model.
        """
        method_rows = self._select_method(method)
        wide = method_rows.pivot(index="residue", columns="class", values="mean")
        return wide.loc[self.residues.index, method_rows["class"].unique()]

    def relevant(self, method: str = "shap") -> pd.DataFrame:
        """List the residues whose mean attribution is an outlier, for each class.

        Parameters
        ----------
        method : {"shap", "lime", "lrp", "saliency"}
            Attribution method.

        Returns
        -------
        DataFrame
            ``class``, ``residue``, ``mean``, ``region`` and ``bw``, in descending order of the
            absolute mean within each class.

        Raises
        ------
        ValueError
            If `method` does not apply to the model.
        """
        method_rows = self._select_method(method)
        relevant_rows = method_rows.loc[method_rows["relevant"], ["class", "residue", "mean"]]
        return relevant_rows.join(self.residues[["region", "bw"]], on="residue").reset_index(
            drop=True
        )

    def consensus(self) -> Consensus:
        """Compare the residues that the methods find relevant for any class.

        Returns
        -------
        Consensus
            The selection of each method, and their overlap.
        """
        methods = self.table["method"].unique()
        return Consensus({m: tuple(self.relevant(m)["residue"].unique()) for m in methods})

    def _get_display_parts(self) -> list[str]:
        by_class = self.relevant().groupby("class", sort=False)["residue"]
        lines = [f"{name}: {format_list(list(residues), 8)}" for name, residues in by_class]
        header = f"<ResidueMaps of {len(self.residues):,} residues; relevant by SHAP>"
        return [header, *(lines or ["none"])]

    def _select_method(self, method: str) -> pd.DataFrame:
        method_rows = self.table[self.table["method"] == method]
        if method_rows.empty:
            raise ValueError(
                f"method={method!r} is unknown. Use one of {list(self.table['method'].unique())}."
            )
        return method_rows


def residue_maps(explainer: Explainer, residues: pd.DataFrame) -> ResidueMaps:
    """Attribute each class to residues, with every applicable method.

    Parameters
    ----------
    explainer : Explainer
        Explainer of a classifier whose feature groups are residues.
    residues : DataFrame
        Result of `residue_table` for the same structure.

    Returns
    -------
    ResidueMaps
        The mean attribution of each residue, and the totals of each region.

    Raises
    ------
    IncompatibleDataError
        If no feature group of the model is in `residues`.
    ValueError
        If the model does not have one output per class.

    Examples
    --------
    >>> maps = ocx.residue_maps(explainer, ocx.residue_table(structure))
    >>> ax = ocx.plot_residue_map(maps, "shap")
    """
    model = explainer.model
    residues = residues[residues.index.isin([column.group for column in model.columns])]
    if residues.empty:
        raise IncompatibleDataError(
            "No feature group of the model is in the index of residues. Train the model on "
            "residue positions of the same structure, or use explainer.ranking()."
        )
    if model.output_names != model.state_names:
        raise ValueError(
            "Residue maps require one output per class, but the model has the outputs "
            f"{list(model.output_names)}. Explain a classifier, or a TS-DAR model's for_states()."
        )
    parts = []
    for method in explainer.methods:
        for name in model.state_names:
            selection = explainer.selection(method, by="group", state=name)
            selection = selection[selection.index.isin(residues.index)]
            mean, relevant = selection[f"mean {name}"], selection["relevant"]
            columns = {"residue": selection.index, "mean": mean, "relevant": relevant}
            parts.append(pd.DataFrame({"method": method, "class": name, **columns}))
    table = pd.concat(parts, ignore_index=True)

    region = residues["region"]
    shap = table[table["method"] == "shap"].join(region, on="residue")
    totals = shap.pivot_table("mean", "region", "class", "sum", sort=False).add_prefix("sum ")
    fractions = explainer.ranking(by="group")["share"].groupby(region).sum()
    regions = pd.concat([region.value_counts().rename("residues"), fractions, totals], axis=1)
    return ResidueMaps(residues, table, regions.sort_values("share", ascending=False))
