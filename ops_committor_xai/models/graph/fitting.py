"""Fitting of the graph preset."""

from __future__ import annotations

from dataclasses import replace

import mdtraj as md
import numpy as np
import torch
from torch import Tensor, nn

from ops_committor_xai.cvs.descriptor import prepare_kernel_inputs
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.data.committor_data import CommittorData
from ops_committor_xai.data.shots import Shots
from ops_committor_xai.frames.composition import find_solute
from ops_committor_xai.frames.frames import Frames, iter_chunks
from ops_committor_xai.models.committor import likelihood
from ops_committor_xai.models.committor.examples import Examples
from ops_committor_xai.models.committor.fitting import FitResult, FitTask
from ops_committor_xai.models.graph.cv import EMBEDDING_SIZE, GraphCV
from ops_committor_xai.models.graph.graphs import GraphLayout, Graphs
from ops_committor_xai.models.graph.network import GraphNetwork, build_graph_network
from ops_committor_xai.models.networks import build_linear_layer, seed_torch
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.models.training import Schedule, train_network
from ops_committor_xai.utils.exceptions import UnsupportedSourceError
from ops_committor_xai.utils.splits import sample_rows, split_blocks

CV_NAME = "graph network"
MAX_CENTERS = 64
CUTOFF = 0.5
_SCHEDULE = Schedule(
    epochs=40, learning_rate=4e-3, patience=12, weight_decay=0.1, cosine=True, evaluation_size=64
)
_BATCH_SIZES = 32, 128
_CALIBRATION_FRAMES = 128


class _Predictor(nn.Module):
    def __init__(self, encoder: GraphNetwork, output_count: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(EMBEDDING_SIZE, output_count)


def choose_layout(shots: Shots, data: CommittorData, *, is_automatic: bool) -> GraphLayout:
    """Center the graph on the atoms of the features in ``data``, and on a small solute."""
    topology = shots.topology
    if not isinstance(topology, md.Topology):
        raise UnsupportedSourceError(
            'preset="graph" requires atoms with a molecular topology, which these shots lack. Use '
            "the default preset."
        )
    centers = {atom for column in data.columns for atom in column.atoms}
    if is_automatic:
        centers.update(find_solute(topology))
        if len(centers) > MAX_CENTERS:  # The campaign's own CVs, which define its states.
            cvs = [cv for item in shots.campaigns for cv in item.rebuilt_cvs.values() if cv]
            centers = {atom for cv in cvs for column in cv.columns for atom in column.atoms}
    if not 0 < len(centers) <= MAX_CENTERS:
        raise ValueError(
            f'preset="graph" requires 1 to {MAX_CENTERS} atoms at the reaction, but the features '
            "identify none or more. Pass CVs on those atoms as features=, such as a DistancesCV "
            "of the atoms that bind. Only their atoms are used."
        )
    return GraphLayout.from_topology(topology, sorted(centers), CUTOFF)


def fit_graph(
    task: FitTask, shots: Shots, layout: GraphLayout, examples: Examples
) -> tuple[FitTask, FitResult]:
    """Train on ``examples``. The task that is returned has the learned features of ``shots``."""
    seed, topology = int(task.generator.integers(2**63)), shots.topology
    encoder = build_graph_network(layout, EMBEDDING_SIZE, seed)
    graphs = _build_graphs(GraphCV(CV_NAME, topology, layout, np.empty(0)), layout, examples.frames)
    sample = sample_rows(len(examples.counts), _CALIBRATION_FRAMES, seed)
    encoder.calibrate([torch.from_numpy(array[sample]) for array in graphs])
    with seed_torch(seed):
        predictor = _Predictor(encoder, task.n_outputs)

    def compute_loss(predictor: _Predictor, counts: Tensor, *graphs: Tensor) -> Tensor:
        outputs = predictor.head(predictor.encoder(*graphs))
        log_p = likelihood.compute_log_probabilities(outputs, task.link, torch.special)
        return -(counts * log_p).sum(1).mean()

    counts = (examples.counts / examples.counts.sum(axis=1).mean()).astype(np.float32)
    training, stopping = (
        [array[rows] for array in (counts, *graphs)]
        for rows in split_blocks(examples.blocks, (9, 1), seed)
    )
    del graphs
    schedule = replace(_SCHEDULE, batch_size=int(np.clip(len(counts) // 200, *_BATCH_SIZES)))
    train_network(
        predictor,
        compute_loss,
        training,
        stopping,
        schedule=schedule,
        seed=seed,
        progress=task.progress,
    )

    weights = torch.cat([values.flatten() for values in encoder.state_dict().values()]).numpy()
    cv = GraphCV(CV_NAME, topology, layout, weights)
    state_x = None if shots.state_frames is None else cv.compute(shots.state_frames)
    data = task.data.with_values(cv.compute(shots.frames), cv.columns, Features([cv]), state_x)
    data.notes = shots.notes
    scaler = Scaler.fit(data.x[np.setdiff1d(task.rows, examples.held_out)], data.columns)
    weight, bias = (values.detach().numpy() for values in predictor.head.parameters())
    head = nn.Sequential(build_linear_layer(weight * scaler.width, bias + weight @ scaler.center))
    task = replace(task, data=data)
    return task, FitResult(
        scaler, head, examples.held_out, task.predict(scaler, head, examples.held_out)
    )


def _build_graphs(cv: GraphCV, layout: GraphLayout, frames: Frames) -> Graphs:
    """Build the graphs in the cells that ``cv`` would use."""
    inputs = (
        prepare_kernel_inputs(cv._remove_placeholder_boxes(chunk))
        for chunk in iter_chunks(frames, 64)
    )
    return Graphs.concatenate([layout.build_graphs(*arrays, np.float32)[0] for arrays in inputs])
