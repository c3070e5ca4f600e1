"""Plots of free energies, umbrella windows and mechanisms."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from ops_committor_xai.plotting.style import DIVERGING, INK, add_legend, ensure_axes, escape_label

if TYPE_CHECKING:
    from ops_committor_xai.analysis.mechanisms import Mechanisms
    from ops_committor_xai.analysis.profiles import FreeEnergy
    from ops_committor_xai.analysis.separatrix import ShotMap
    from ops_committor_xai.data.umbrella_samples import UmbrellaSamples

_ENERGY_LABEL = "free energy (kJ/mol)"
_ENERGY_COLORMAP = ListedColormap(np.linspace((0.45, 0.42, 0.3), (0.98, 0.97, 0.9), 256))
_MAX_POINTS = 1500


def plot_profile(profile: FreeEnergy, ax: Axes | None = None) -> Axes:
    """Plot a free energy along one CV, with a band of one error.

    Parameters
    ----------
    profile : FreeEnergy
        Result of `free_energy` for one CV.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.

    Raises
    ------
    ValueError
        If `profile` has two CVs.
    """
    if len(profile.names) != 1:
        raise ValueError(f"profile has two CVs, {list(profile.names)}. Draw it with plot_surface.")
    ax, (x,), y = ensure_axes(ax), profile.centers, profile.values
    (line,) = ax.plot(x, y, ".-")
    ax.fill_between(
        x, y - profile.errors, y + profile.errors, color=line.get_color(), alpha=0.25, lw=0
    )
    ax.set(xlabel=escape_label(profile.names[0]), ylabel=_ENERGY_LABEL)
    return ax


def plot_surface(surface: FreeEnergy, shots: ShotMap | None = None, ax: Axes | None = None) -> Axes:
    """Plot a free energy along two CVs, optionally with shots and their p_B = ½ line.

    Parameters
    ----------
    surface : FreeEnergy
        Result of `free_energy` for two CVs.
    shots : ShotMap, optional
        Result of `map_shots` for the same CVs.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.

    Raises
    ------
    ValueError
        If `surface` has one CV.
    """
    if len(surface.names) != 2:
        raise ValueError(f"surface has one CV, {surface.names[0]!r}. Draw it with plot_profile.")
    ax, energies = ensure_axes(ax, size=(6.2, 4.9)), np.ma.masked_invalid(surface.values.T)
    mesh = ax.pcolormesh(*surface.edges, energies, cmap=_ENERGY_COLORMAP)
    levels = MaxNLocator(8).tick_values(0, energies.max())
    ax.contour(*surface.centers, energies, levels, colors="white", linewidths=0.5)
    ax.figure.colorbar(mesh, ax=ax, label=_ENERGY_LABEL)
    if shots is not None:
        sample = slice(None, None, len(shots.points) // _MAX_POINTS + 1)
        (x, y), fractions = shots.points[sample].T, shots.observed[sample]
        points = ax.scatter(x, y, 7, fractions, cmap=DIVERGING, vmin=0, vmax=1, lw=0, zorder=3)
        label = f"fraction of shots that reach {escape_label(shots.state)}; the line is ½"
        ax.figure.colorbar(points, ax=ax, label=label, location="top", shrink=0.7, aspect=35)
        if np.nanmin(shots.committor) < 0.5 < np.nanmax(shots.committor):
            ax.contour(*shots.grid, shots.committor.T, [0.5], colors=INK, linewidths=2, zorder=4)
    ax.set(xlabel=escape_label(surface.names[0]), ylabel=escape_label(surface.names[1]))
    ax.set(xlim=surface.edges[0][[0, -1]], ylim=surface.edges[1][[0, -1]])
    return ax


def plot_windows(samples: UmbrellaSamples, ax: Axes | None = None) -> Axes:
    """Plot the samples of each umbrella window, to show gaps between windows.

    Parameters
    ----------
    samples : UmbrellaSamples
        Samples along one CV (histograms) or two (points).
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax, names = ensure_axes(ax), [escape_label(name) for name in samples.windows.names]
    for window in range(len(samples.windows)):
        values = samples.values[samples.window == window]
        if len(names) == 1:
            ax.hist(values[:, 0], 20, density=True, histtype="step")
        else:
            sample = values[:: len(values) // 200 + 1]
            ax.scatter(sample[:, 0], sample[:, 1], s=3, lw=0)
    ax.set(xlabel=names[0], ylabel=names[1] if len(names) > 1 else "density in each window")
    return ax


def plot_mechanisms(
    mechanisms: Mechanisms, column: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a weighted histogram of the paths of each mechanism.

    Parameters
    ----------
    mechanisms : Mechanisms
        Paths classified by mechanism.
    column : str, optional
        Column of ``mechanisms.paths``, such as ``"time"``. By default, the classifying CV.
    ax : Axes, optional
        Axes to draw on. By default, those of a new figure.

    Returns
    -------
    Axes
        The axes of the plot.
    """
    ax, paths, column = ensure_axes(ax), mechanisms.paths, column or mechanisms.name
    edges = _compute_bin_edges(paths[column].to_numpy())
    for label, mechanism_paths in paths.groupby("mechanism", sort=True):
        fraction = mechanisms.table.loc[label, "share"]
        weights = mechanism_paths["weight"] / paths["weight"].sum()
        ax.hist(
            mechanism_paths[column],
            edges,
            weights=weights,
            alpha=0.7,
            label=f"{escape_label(label)}, {fraction:.0%}",
        )
    ax.set_xlabel(
        "transition time" if column == "time" else f"{escape_label(column)} at the transition state"
    )
    ax.set_ylabel("fraction of the path ensemble")
    add_legend(ax)
    return ax


def _compute_bin_edges(values: np.ndarray) -> list[float]:
    """Compute about 30 bins, each of which spans equally many levels of discrete values."""
    distinct = np.unique(np.round(values, 9))
    if len(distinct) < 2:
        return [distinct[0] - 0.5, distinct[0] + 0.5]
    step = np.diff(distinct).min()
    width = step * np.ceil(np.ptp(distinct) / step / 30)
    return np.arange(distinct[0] - step / 2, distinct[-1] + width, width).tolist()
