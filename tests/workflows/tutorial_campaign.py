"""Alanine dipeptide as in OPS's tutorial: periodic states with a bound at -π, one-way shooting."""

from dataclasses import replace

import mdtraj as md
import numpy as np
import openpathsampling as paths

import ops_committor_xai as ocx
from ops_committor_xai.utils.seeding import seed_ops


def build_system():
    alanine = ocx.alanine_dipeptide(seed=0)
    phi = paths.MDTrajFunctionCV(
        "phi", md.compute_dihedrals, alanine.engine.topology, indices=[[4, 6, 8, 14]]
    ).with_diskcache()
    states = tuple(
        paths.PeriodicCVDefinedVolume(phi, *np.radians(bounds).tolist(), -np.pi, np.pi).named(name)
        for name, bounds in {"C_7eq": (-180, -40), "C_7ax": (40, 130)}.items()
    )
    return replace(alanine, states=states)


def write_one_way_campaign(path, step_count):
    system = build_system()
    first_path = system.initial_path(seed=0)
    scheme = paths.OneWayShootingMoveScheme(system.network, engine=system.engine)
    storage = paths.Storage(str(path), "w", template=first_path[0])
    sampler = paths.PathSampling(
        storage, scheme, scheme.initial_conditions_from_trajectories(first_path)
    )
    sampler.allow_refresh, sampler.save_frequency = False, 50
    with seed_ops(1):
        sampler.run(step_count)
    storage.close()
