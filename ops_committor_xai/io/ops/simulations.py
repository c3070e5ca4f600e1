"""The simulations in a file: what kind each is, and which states it defines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ops_committor_xai.io.ops.file import OpsFile
from ops_committor_xai.io.ops.moves import Step
from ops_committor_xai.io.ops.records import Record


@dataclass(frozen=True)
class Simulation:
    """A committor run, a path-sampling run, or another run, which has no network or randomizer.

    Attributes
    ----------
    initial, final : tuple of Record
        The states in which its paths start and end. A committor run has only final ones.
    randomizer : Record or None
        What draws a committor run's velocities. None for any other run.
    """

    record: Record | None
    network: Record | None = None
    initial: tuple[Record, ...] = ()
    final: tuple[Record, ...] = ()
    randomizer: Record | None = None

    @property
    def states(self) -> list[Record]:
        """All states, each once, the initial ones first."""
        return list(
            {state.uuid or id(state): state for state in self.initial + self.final}.values()
        )

    @property
    def is_tis(self) -> bool:
        return self.network is not None and "trans_info" in self.network.fields

    @property
    def samples_only_transitions(self) -> bool:
        """Whether every path that it samples joins two different states."""
        if self.network is None or self.is_tis:
            return False
        return all(start != end for start, end in self.network.fields.get("transitions", ()))

    @property
    def stops_at_states(self) -> bool:
        """Whether every shot ends on entering a state, so that its last frame gives the outcome.

        A path of fixed length runs on, and so may a TPS path through a third state.
        """
        if self.network is None:
            return self.randomizer is not None and bool(self.final)
        if self.is_tis:
            return self.network.cls == "MSTISNetwork" or len(self.states) == 2
        return self.network.cls == "TPSNetwork" and len(self.states) == 2

    def is_second_half_unbiased(self, order: int, *, is_even_mix: bool) -> bool:
        """Return whether the second halves of a stock two-way mover are committor data."""
        cls = self.network.cls if self.network else ""
        return is_second_half_unbiased(cls, self.initial, self.final, order, is_even_mix)

    def infer_first_outcome(self, order: int) -> Record | None:
        """Return the state that a first half must have reached if its second half ran."""
        required = self.final if order > 0 else self.initial
        is_certain = self.stops_at_states and len(required) == 1 and not (self.is_tis and order > 0)
        return required[0] if is_certain else None


def is_second_half_unbiased(
    network_class: str,
    initial: Sequence[object],
    final: Sequence[object],
    order: int,
    is_even_mix: bool,
) -> bool:
    """Return whether the second half of a stock two-way shot runs independently of the first.

    OPS skips it unless the first half, in the direction ``order``, ended in a permitted state. The
    two halves are correlated under inertia, so that selection is a bias. In an even mix of both
    orders between two states, the conditions are complementary, and their biases cancel.
    """
    if network_class in ("MISTISNetwork", "MSTISNetwork"):
        return order > 0  # A TIS path may end in any state, but must start in its own.
    if network_class != "TPSNetwork":
        return False
    states = {*initial, *final}
    is_complementary = len(initial) == len(final) == 1 and len(states) == 2
    return {*(final if order > 0 else initial)} == states or (is_even_mix and is_complementary)


def read_simulation(file: OpsFile, id: str | None) -> Simulation:
    """Read the simulation with this id. If it names no network, use the file's only one."""
    record = file.get_record(id)
    fields = record.fields if record else {}
    if record and "randomizer" in fields:
        # Reactive-flux and S-shooting runs stop their shots by other rules.
        if "states" not in fields and record.cls != "ShootFromSnapshotsSimulation":
            return Simulation(record)
        states = _resolve_records(file, fields.get("states") or ())
        return Simulation(
            record, final=states, randomizer=file.resolve_record(fields["randomizer"])
        )
    if record and "move_scheme" not in fields and not record.cls.endswith("PathSampling"):
        return Simulation(record, final=_resolve_records(file, fields.get("states") or ()))
    scheme = file.resolve_record(fields.get("move_scheme"))
    network = file.resolve_record(scheme.fields.get("network")) if scheme else None
    if network is None and len(networks := file.get_records("network")) == 1:
        network = networks[0]
    if network is None:
        return Simulation(record)
    initial, final = _get_network_states(network)
    return Simulation(
        record, network, _resolve_records(file, initial), _resolve_records(file, final)
    )


def read_simulations(file: OpsFile, steps: Sequence[Step]) -> dict[str | None, Simulation]:
    """Read the simulations of these steps, by id, in order of appearance."""
    return {id: read_simulation(file, id) for id in dict.fromkeys(s.simulation for s in steps)}


def _get_network_states(network: Record) -> tuple[Sequence[Any], Sequence[Any]]:
    match network.fields:
        case {"initial_states": initial, "final_states": final}:
            return initial, final
        case {"states": states}:
            return states, states
        case {"trans_info": transitions}:
            return [entry[0] for entry in transitions], [entry[-1] for entry in transitions]
        case {"transitions": dict(transitions)}:
            return [start for start, _ in transitions], [end for _, end in transitions]
    return (), ()


def _resolve_records(file: OpsFile, references: Sequence[Any]) -> tuple[Record, ...]:
    return tuple(filter(None, map(file.resolve_record, dict.fromkeys(references))))
