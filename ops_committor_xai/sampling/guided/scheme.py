"""The move scheme of guided shooting."""

from __future__ import annotations

import numpy as np
import openpathsampling as paths
from openpathsampling.engines import DynamicsEngine
from openpathsampling.high_level.network import GeneralizedTPSNetwork

from ops_committor_xai.cvs.volumes import get_state_names
from ops_committor_xai.sampling.engines.velocities import MaxwellBoltzmann
from ops_committor_xai.sampling.guided.mover import GuidedShootingMover
from ops_committor_xai.sampling.guided.outcomes import get_network_states
from ops_committor_xai.sampling.guided.selector import CommittorSelector
from ops_committor_xai.sampling.guided.stock_serialization import StoredAsStock
from ops_committor_xai.sampling.guided.walker import WalkerExchangeMover, WalkerShootingMover
from ops_committor_xai.utils.exceptions import IncompatibleDataError
from ops_committor_xai.utils.types import QuantityLike
from ops_committor_xai.utils.units import strip_units


class GuidedShootingMoveScheme(paths.MoveScheme, StoredAsStock):
    """Shoot two-way with new velocities, from the frames that a committor model favors.

    A new transition path is accepted with probability min(1, Σ_old f / Σ_new f), where f is the
    selector's weight. Files store this scheme as stock uniform two-way shooting, so that OPS opens
    them without this package.

    Parameters
    ----------
    network : TPSNetwork or FixedLengthTPSNetwork
        Network whose ensemble is sampled.
    selector : CommittorSelector
        Selector of the shooting points.
    engine : DynamicsEngine
        Any OPS engine.
    temperature : float or Quantity, optional
        Temperature of the new velocities in K (kT for the toy engine). By default the thermostat's;
        required for an engine without one.
    max_length : int, optional
        Maximum frame count of a flexible-length path. By default the engine's ``n_frames_max``.
    turn_around : bool
        Whether to use the time reverse of a trial that is in the ensemble only when reversed.
        Disable it for dynamics that is not time-reversible, as in a driven system.
    walker : bool
        Whether to shoot from a second path that accepts every transition path, and is exchanged
        with the active one. `weighted_paths` then gives lower variance for the same dynamics.
    seed : int, optional
        Seed of the velocities and the acceptance tests. By default OPS's generator is used.

    Raises
    ------
    TypeError
        If ``selector`` is not a `CommittorSelector`.
    ValueError
        If the scheme cannot sample ``network``, or ``max_length`` is invalid.

    Examples
    --------
    >>> system = ocx.alanine_dipeptide()
    >>> selector = ocx.CommittorSelector([ocx.DihedralsCV("dihedrals", system.topology)])
    >>> scheme = ocx.GuidedShootingMoveScheme(system.network, selector, system.engine)
    """

    stock_class = paths.MoveScheme

    def __init__(
        self,
        network: GeneralizedTPSNetwork,
        selector: CommittorSelector,
        engine: paths.engines.DynamicsEngine,
        *,
        temperature: QuantityLike | None = None,
        max_length: int | None = None,
        turn_around: bool = True,
        walker: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(network)
        if not isinstance(selector, CommittorSelector):
            raise TypeError(
                f"The selector must be a CommittorSelector, not a {type(selector).__name__}. "
                "CommittorSelector(features) without a model picks uniformly."
            )
        fixed_length = _get_fixed_length(network)
        _assign_states(selector, get_network_states(network))
        self.selector, self.engine = selector, engine
        self.options = {
            "temperature": None if temperature is None else float(strip_units(temperature)),
            "max_length": None if max_length is None else int(max_length),
            "turn_around": bool(turn_around),
            "walker": bool(walker),
        }
        mover = (WalkerShootingMover if walker else GuidedShootingMover)(
            network.sampling_ensembles[0],
            selector,
            MaxwellBoltzmann(engine, temperature),
            length=_resolve_length(engine, fixed_length, max_length),
            fixed=fixed_length is not None,
            turn_around=turn_around,
            rng=paths.default_rng() if seed is None else np.random.default_rng([seed, 1]),
        ).named("GuidedShooting")
        if walker:
            exchange = WalkerExchangeMover(mover).named("WalkerExchange")
            mover = paths.SequentialMover([mover, exchange]).named("GuidedWalker")
        self.movers["shooting"] = [mover]
        self.append(paths.strategies.OrganizeByMoveGroupStrategy())


def _get_fixed_length(network: paths.TransitionNetwork) -> int | None:
    """Return a network's fixed path length or None. Raise for an unsupported network."""
    hint = "Use the selector in a stock strategy instead, such as TwoWayShootingStrategy."
    if not isinstance(network, GeneralizedTPSNetwork):
        raise ValueError(f"This scheme needs a TPS network, not {type(network).__name__}. {hint}")
    length = getattr(network.sampling_transitions[0], "length", None)
    states = get_network_states(network)
    if length is None and len(states) > 2:
        starts = {start for start, _ in network.transitions}
        is_complete = len(network.transitions) == len(starts) * (len(states) - 1)
        if not is_complete or _count_union_parts(network.sampling_ensembles[0]) != len(starts):
            raise ValueError(
                "This network lets a path pass through a state on its way to another, but guided "
                f"shots stop at every state. {hint}"
            )
    return length


def _count_union_parts(ensemble: paths.Ensemble) -> int:
    if isinstance(ensemble, paths.UnionEnsemble):
        return _count_union_parts(ensemble.ensemble1) + _count_union_parts(ensemble.ensemble2)
    return 1


def _assign_states(selector: CommittorSelector, states: list[paths.Volume]) -> None:
    selector_states = selector.states = selector.states or states
    if len(selector_states) != len(states) or any(state not in states for state in selector_states):
        raise IncompatibleDataError(
            f"The selector's states {get_state_names(selector_states)} are not those of the "
            f"network, {get_state_names(states)}. Omit states= to use the network's."
        )
    if len(set(get_state_names(selector_states))) < len(selector_states):
        raise ValueError(
            f"The states are named {get_state_names(selector_states)}. Use unique names."
        )


def _resolve_length(
    engine: DynamicsEngine, fixed_length: int | None, max_length: int | None
) -> int:
    if fixed_length is not None and max_length is not None:
        raise ValueError(
            f"max_length={max_length} (--max-length) applies only to flexible-length networks. "
            "Omit it."
        )
    engine_limit = engine.options["n_frames_max"]
    length = next((n for n in (fixed_length, max_length, engine_limit) if n is not None), None)
    if length is None or length < 3:
        raise ValueError(
            f"The path length limit is {length}. Pass max_length= (--max-length) of 3 or more."
        )
    if engine_limit and length > engine_limit:
        raise ValueError(
            f"Paths may have {length} frames, but the engine stops at {engine_limit}. "
            "Raise the engine's n_frames_max."
        )
    return length
