"""Loading, simulating and reporting a study by name."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ops_committor_xai.utils.atomic_files import make_directory, require_writable
from ops_committor_xai.utils.executors import ExecutorLike
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.workflows.analysis import Analysis
from ops_committor_xai.workflows.reports.report import prepare_output_directory
from ops_committor_xai.workflows.studies.alanine_water import findings as alanine_findings
from ops_committor_xai.workflows.studies.alanine_water import simulation as alanine_simulation
from ops_committor_xai.workflows.studies.data import StudyData
from ops_committor_xai.workflows.studies.magnesium_rna import findings as magnesium_findings
from ops_committor_xai.workflows.studies.magnesium_rna import simulation as magnesium_simulation
from ops_committor_xai.workflows.studies.nacl import findings as nacl_findings
from ops_committor_xai.workflows.studies.nacl import simulation as nacl_simulation
from ops_committor_xai.workflows.studies.stages import StageRunner

DATA_FILE = "data.npz"


class _Study(NamedTuple):
    simulation: ModuleType  # Defines build_features and simulate, and lies beside the data file.
    findings: ModuleType  # Defines analyze_study.


STUDIES = {
    "nacl": _Study(nacl_simulation, nacl_findings),
    "alanine-water": _Study(alanine_simulation, alanine_findings),
    "magnesium-rna": _Study(magnesium_simulation, magnesium_findings),
}


def load_study(name: str, path: FilePath | None = None) -> StudyData:
    """Load the features, shots and umbrella samples of a study.

    Parameters
    ----------
    name : {"nacl", "alanine-water", "magnesium-rna"}
        The study.
    path : FilePath, optional
        A ``data.npz`` that `simulate_study` wrote. By default the one bundled with the package.

    Returns
    -------
    StudyData
        Its ``shots`` can be passed to `analyze` or `CommittorTrainer.fit`.

    Raises
    ------
    ValueError
        If ``name`` is unknown.
    IncompatibleDataError
        If ``path`` contains the features of another study.

    Examples
    --------
    >>> study = ocx.load_study("nacl")
    >>> model = ocx.CommittorTrainer().fit(study.shots)
    """
    simulation = _get_study(name).simulation
    bundled_path = Path(simulation.__file__ or "").with_name(DATA_FILE)
    return StudyData.load(path or bundled_path, simulation.build_features())


def simulate_study(
    name: str,
    folder: FilePath,
    *,
    effort: float = 1.0,
    executor: ExecutorLike | None = None,
    seed: int = 0,
    progress: bool = True,
) -> StudyData:
    """Simulate a study, and write its ``data.npz``.

    Parameters
    ----------
    name : {"nacl", "alanine-water", "magnesium-rna"}
        The study.
    folder : FilePath
        The output directory. An interrupted simulation resumes from the files in it.
    effort : float
        Scales every number of samples and configurations. The bundled data have ``effort=1``.
    executor : Executor, Dask Client or int, optional
        Runs the windows and shots. An int is a number of local processes. By default they run in
        this process.
    seed : int
        Random seed of all stages.
    progress : bool
        Whether to show progress bars.

    Returns
    -------
    StudyData
        The content of the new ``data.npz``.

    Raises
    ------
    ValueError
        If ``name`` is unknown, or ``effort`` is not positive.

    Examples
    --------
    >>> study = ocx.simulate_study("nacl", "nacl-simulation", effort=4, executor=8)
    """
    simulation = _get_study(name).simulation
    if not effort > 0:
        raise ValueError(f"effort must be positive, got {effort}. The bundled data have effort=1.")
    runner = StageRunner(make_directory(folder), effort, executor, seed, progress)
    data_path = runner.directory / DATA_FILE
    require_writable(data_path)
    simulation.simulate(runner).save(data_path)
    return load_study(name, data_path)


def run_study(
    name: str,
    output_directory: Path,
    *,
    simulate: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Analysis:
    """Analyze a study's bundled data, or a new simulation, and write the report."""
    command = f"demo {name}"
    prepare_output_directory(output_directory, command)
    if simulate:
        directory = output_directory / f"{name}-simulation"
        study = simulate_study(name, directory, seed=seed, progress=progress)
    else:
        study = load_study(name)
    analysis, report = _get_study(name).findings.analyze_study(study, seed, progress)
    report.command = command
    report.write(output_directory)
    return analysis


def _get_study(name: str) -> _Study:
    if name not in STUDIES:
        raise ValueError(f"name={name!r} is not a study. Choose from {', '.join(STUDIES)}.")
    return STUDIES[name]
