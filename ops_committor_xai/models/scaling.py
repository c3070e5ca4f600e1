"""Column-wise standardization of features, including skewed and nearly constant ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ops_committor_xai.cvs.columns import Column

# Variation of a few units in the last place is round-off. Coordinates are stored in float32.
_ROUND_OFF = 2 * float(np.finfo(np.float32).eps)
_CHUNK_VALUES = 1 << 15
_CHUNK_ROWS = 2048
_SAMPLE_ROWS = 512
_MIN_VARYING_ROWS = 10
# Clipping keeps an outlier in one feature of a new frame from dominating the other features.
MAX_ABS_Z = 30.0
# Minimum gain in Gaussian log-likelihood per row for which a column is warped.
_MIN_WARP_GAIN = 0.07


@dataclass(frozen=True, eq=False)
class Scaler:
    """A column-wise map from raw features x to standardized inputs z.

    With u = (x - center) / width, z = gain * (t - shift), where t = asinh(u) in warped columns
    and t = u in the others. The warp is linear near its center and logarithmic far from it, so it
    is smooth, monotonic and defined for any input. z is clipped to ±30. A constant column has
    gain 0, and so has a raw dihedral whose sine and cosine are columns too, since it jumps at ±π.
    """

    center: np.ndarray
    width: np.ndarray
    warped: np.ndarray
    shift: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(
        cls, x: np.ndarray, columns: Sequence[Column] | None = None, *, warp: bool = False
    ) -> Scaler:
        """Fit the scaler that gives each column of ``x`` mean 0 and variance 1.

        Parameters
        ----------
        x : ndarray, shape (n_rows, n_columns)
            Raw features.
        columns : sequence of Column, optional
            Supplies the resolution of each column, and the groups that have a common scale.
        warp : bool
            Whether to compress the tails of skewed and heavy-tailed columns.
        """
        n_columns = x.shape[1]
        zeros, ones = np.zeros(n_columns), np.ones(n_columns)
        unwarped = np.zeros(n_columns, dtype=bool)
        mean, std = cls(zeros, ones, unwarped, zeros, ones)._compute_moments(x)
        resolution = np.array([column.resolution for column in columns]) if columns else zeros
        varies = std > np.maximum(resolution, _ROUND_OFF * np.abs(mean))
        if columns:
            varies &= ~_find_redundant_angles(columns)
        scale_groups = np.array([c.shared_scale for c in columns] if columns else [""] * n_columns)
        for label in set(scale_groups) - {""}:
            std[scale_groups == label] = np.sqrt(np.mean(std[scale_groups == label] ** 2))
        std = np.where(varies, std, 1.0)
        sample = np.sort(x[:: -(-len(x) // _SAMPLE_ROWS)].astype(float), axis=0)
        sample[0], sample[-1] = x.min(axis=0), x.max(axis=0)
        scaler = cls(mean, std, unwarped, zeros, varies.astype(float))
        if warp:
            center, width, warped = _find_best_warp(sample, resolution)
            max_abs = np.abs(sample[[0, -1]]).max(axis=0)
            is_bounded = (max_abs > 0.99) & (max_abs <= 1)  # Sines and cosines have no tails.
            warped &= varies & (scale_groups == "") & ~is_bounded
            center, width = np.where(warped, center, mean), np.where(warped, width, std)
            shift, std = cls(center, width, warped, zeros, ones)._compute_moments(x)
            scaler = cls(center, width, warped, shift, varies / np.where(warped, std, 1.0))

        # A column that varies in only a few rows is uninformative, and has outliers in new frames.
        ranks = np.rint((len(sample) - 1) * np.array([0, 0.05, 0.95, 1])).astype(int)
        minimum, low, high, maximum = (scaler._warp(sample[ranks]) - scaler.shift) * scaler.gain
        is_sparse = (high - low < 0.05) & (len(x) < _MIN_VARYING_ROWS * (maximum - minimum) ** 2)
        return replace(scaler, gain=np.where(is_sparse, 0.0, scaler.gain))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Standardize the rows ``x``, and return them in float32."""
        z = np.empty(x.shape, dtype=np.float32)
        for rows in _make_row_slices(x):
            t = self._warp(x[rows])
            t -= self.shift
            t *= self.gain
            z[rows] = t.clip(-MAX_ABS_Z, MAX_ABS_Z, out=t)
        return z

    def apply_in_chunks(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        x: np.ndarray,
        rows: np.ndarray | None = None,
    ) -> np.ndarray:
        """Apply ``function`` to standardized chunks of ``x`` or ``x[rows]``, and concatenate."""
        n_rows = len(x if rows is None else rows)
        chunks = (np.s_[i : i + _CHUNK_ROWS] for i in range(0, max(n_rows, 1), _CHUNK_ROWS))
        return np.concatenate([function(self(x[c if rows is None else rows[c]])) for c in chunks])

    def inverse(self, z: np.ndarray) -> np.ndarray:
        """Map standardized rows ``z`` to raw features. Constant columns get their mean."""
        t = z / np.where(self.gain > 0, self.gain, np.inf) + self.shift
        np.sinh(t, out=t, where=self.warped)
        return self.center + self.width * t

    def _warp(self, x: np.ndarray) -> np.ndarray:
        u = x - self.center
        u /= self.width
        if self.warped.any():
            u[:, self.warped] = np.arcsinh(u[:, self.warped].clip(-1e30, 1e30).astype(np.float32))
        return u

    def _compute_moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the mean and standard deviation of t about the first row, for precision."""
        origin = self._warp(x[:1])[0]
        first, second = np.zeros_like(origin), np.zeros_like(origin)
        for rows in _make_row_slices(x):
            t = self._warp(x[rows]) - origin
            first += t.sum(axis=0) / len(x)
            second += np.einsum("ij,ij->j", t, t) / len(x)
        return origin + first, np.sqrt(np.maximum(second - first**2, 0.0))


def _find_redundant_angles(columns: Sequence[Column]) -> np.ndarray:
    present = {(c.kind, atoms) for c in columns if c.kind for atoms in (c.atoms, c.atoms[::-1])}
    return np.array(
        [
            c.kind == "dihedral"
            and {("sin_dihedral", c.atoms), ("cos_dihedral", c.atoms)} <= present
            for c in columns
        ]
    )


def _make_row_slices(x: np.ndarray) -> list[slice]:
    step = max(1, _CHUNK_VALUES // max(1, x.shape[1]))
    return [slice(start, start + step) for start in range(0, len(x), step)]


def _find_best_warp(
    sorted_sample: np.ndarray, resolution: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the warp that makes each column most Gaussian: its center, width and whether to use it.

    A center at either extreme of the data acts as a logarithm, and one at the median compresses
    both tails. Widths stay well above round-off, so that round-off is never amplified.
    """
    ranks = np.rint((len(sorted_sample) - 1) * np.array([0.002, 0.16, 0.5, 0.84, 0.998])).astype(
        int
    )
    low, lower, median, upper, high = sorted_sample[ranks]
    noise = np.maximum.reduce(
        [resolution, _ROUND_OFF * np.abs(median), 1e-14 * np.ptp(sorted_sample, 0)]
    )
    scale = np.maximum(np.where(upper > lower, (upper - lower) / 2, (high - low) / 10), 100 * noise)
    scale = np.where(high - low > 100 * noise, scale, np.inf)
    sample = ((sorted_sample - median) / scale).astype(np.float32)
    low, high = ((edge - median) / scale for edge in (low, high))
    warps = [(edge, width) for edge in (low, high) for width in (0.02, 0.15, 1.0)]
    warps += [(np.zeros_like(low), width) for width in (1.0, 3.0)]
    gains = []
    for center, width in warps:
        u = (sample - center.astype(np.float32)) / width
        root = np.sqrt(1 + u * u)
        t = np.copysign(np.log(np.abs(u) + root), u)
        std_ratio = (u.std(axis=0, dtype=float) + 1e-30) / (t.std(axis=0) + 1e-30)
        gains.append(np.log(std_ratio) - np.log(root).mean(axis=0))
    is_beneficial = np.isfinite(scale) & (np.max(gains, axis=0) > _MIN_WARP_GAIN + 4 / len(sample))
    best_indices, scale = np.argmax(gains, axis=0), np.where(is_beneficial, scale, 1.0)
    centers, widths = zip(*warps, strict=True)
    return (
        median + scale * np.choose(best_indices, centers),
        scale * np.take(widths, best_indices),
        is_beneficial,
    )
