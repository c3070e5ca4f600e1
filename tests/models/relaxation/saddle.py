"""A harmonic saddle with a known committor, whose unstable mode is not the first coordinate."""

import numpy as np
from openpathsampling.engines import toy
from scipy import stats

import ops_committor_xai as ocx
from ops_committor_xai.frames.frames import Frames

UNSTABLE_MODE = np.array([0.6, 0.8, 0.0])


class QuadraticPotential(toy.PES):
    def __init__(self, hessian):
        super().__init__()
        self.hessian = hessian

    def V(self, particle):
        return particle.positions @ self.hessian @ particle.positions / 2

    def dVdx(self, particle):
        return self.hessian @ particle.positions


class Saddle:
    """Without friction, a shot at kT = 1 ends on the side of s + v, so p_B = Φ(s)."""

    def __init__(self):
        hessian = 9 * np.eye(3) - 10 * np.outer(UNSTABLE_MODE, UNSTABLE_MODE)
        topology = toy.Topology(3, [1.0] * 3, QuadraticPotential(hessian))
        self.engine = toy.Engine({"integ": toy.LangevinBAOABIntegrator(0.02, 1.0, 0.01)}, topology)
        self.visible_cv = ocx.CoordinatesCV("coordinates", 3).take([0, 2], "visible")

    def draw_frames(self, count, seed):
        xyz = np.random.default_rng(seed).normal(size=(count, 1, 3))
        return Frames(xyz, None, self.engine.topology)

    def compute_committor(self, frames):
        return stats.norm.cdf(frames.xyz[:, 0] @ UNSTABLE_MODE)

    def draw_shots(self, frame_count, shot_count, seed):
        frames, rows = (
            self.draw_frames(frame_count, seed),
            np.arange(frame_count).repeat(shot_count),
        )
        outcomes = (
            np.random.default_rng([seed, 1]).random(len(rows))
            < self.compute_committor(frames)[rows]
        )
        return ocx.Shots.from_outcomes(frames, "AB", rows, outcomes, source_path=rows // 10)
