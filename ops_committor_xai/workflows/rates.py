"""The pipeline of ``committor-xai rate``: from a campaign to a report on its rates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ops_committor_xai.cvs.features import Features
from ops_committor_xai.cvs.volumes import StatesLike
from ops_committor_xai.data.campaign_features import bind_features
from ops_committor_xai.data.stored_cv import StoredCV
from ops_committor_xai.frames.frames import as_frames
from ops_committor_xai.io.campaign_setup import load_setup, read_campaign_dynamics
from ops_committor_xai.io.ops.stored_cvs import OpsCampaignCVs
from ops_committor_xai.io.ops.stored_volumes import iter_volume_cvs
from ops_committor_xai.io.ops.tis import is_tis_campaign
from ops_committor_xai.io.paths import read_paths
from ops_committor_xai.io.rate_file import RateStore, is_rate_file
from ops_committor_xai.io.shot_file import read_shot_file
from ops_committor_xai.sampling.rates.result import ReweightedPaths
from ops_committor_xai.sampling.rates.reweighting import reweight_paths
from ops_committor_xai.sampling.rates.sampler import RateSampler
from ops_committor_xai.workflows.collection import open_executor
from ops_committor_xai.workflows.reports.rates import build_rate_report
from ops_committor_xai.workflows.reports.report import prepare_output_directory
from ops_committor_xai.workflows.state_options import StateOptions

RUN_FILE = "run.rates"
_DEFAULT_SHOT_COUNT = 10_000


def estimate_rates(
    file: Path,
    output_directory: Path,
    state_options: StateOptions,
    budget: Mapping[str, Any],
    *,
    cv_names: Sequence[str] = (),
    flux: Mapping[str, float] | None = None,
    discard: int = 0,
    progress: bool = True,
    **sampler_options: Any,
) -> ReweightedPaths:
    """Reweight a rate file or a TIS campaign, or else sample from a campaign. Write the report.

    ``budget`` holds the limits of `RateSampler.run`. With one, a TIS campaign is sampled from too.
    """
    has_budget = any(value is not None for value in budget.values())
    is_finished_run = is_rate_file(file)
    if is_finished_run and has_budget:
        raise ValueError(
            f"{file} holds no engine to sample with. To continue it, pass the campaign that it "
            "started from, with the same --out."
        )
    states = None if is_finished_run else state_options.load_states([file])
    is_sampling = has_budget or not (is_finished_run or is_tis_campaign(file))
    if is_sampling and (flux or discard):
        raise ValueError("--flux and --discard apply only to a TIS campaign without a budget.")
    directory, trust = prepare_output_directory(output_directory, "rate"), state_options.trust
    if is_sampling:
        budget = budget if has_budget else {"n_shots": _DEFAULT_SHOT_COUNT}
        options = {"cv_names": cv_names, "progress": progress, **sampler_options}
        paths = _sample_paths(file, directory / RUN_FILE, states, trust, budget, **options)
    else:
        paths = reweight_paths(file, states, trust, flux=flux, discard=discard, progress=progress)
    names = list(dict.fromkeys([*cv_names, *paths.default_cv_names]))
    report = build_rate_report(paths, f"Rates from {file.name}", names)
    report.inputs = [file, directory / RUN_FILE] if is_sampling else [file]
    report.dynamics = (
        read_shot_file(file, RateStore).dynamics
        if is_finished_run
        else read_campaign_dynamics(file)
    )
    report.write(directory)
    return paths


def _sample_paths(
    campaign: Path,
    run_file: Path,
    states: StatesLike | None,
    trust: bool,
    budget: Mapping[str, Any],
    *,
    cv_names: Sequence[str],
    feature_names: Sequence[str] = (),
    coordinate_name: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> ReweightedPaths:
    setup = load_setup(campaign, states, trust, sampling=False)
    volumes = [v.named(name) for v, name in zip(setup.states, setup.state_names, strict=True)]
    state_cvs = {cv.name: cv for volume in volumes for cv in iter_volume_cvs(volume)}

    def load_cvs(names: Sequence[str]) -> Features | None:
        if not names:
            return None
        cvs = [state_cvs.get(name, name) for name in names]
        features, _ = bind_features(cvs, as_frames([]), [OpsCampaignCVs(campaign, trust)])
        if stored := [cv.name for cv in features.cvs if isinstance(cv, StoredCV)]:
            raise ValueError(
                f"The CV {stored[0]!r} is stored as code or as values alone, and defines no state. "
                "To evaluate it on new frames, pass it to RateSampler in Python."
            )
        return features

    coordinate = load_cvs([coordinate_name] if coordinate_name else [])
    with open_executor(workers, scheduler) as executor:
        sampler = RateSampler(
            setup.engine,
            volumes,
            run_file,
            executor,
            cvs=load_cvs(cv_names) or (),
            features=load_cvs(feature_names),
            coordinate=coordinate and coordinate.cvs[0],
            **options,
        )
        return sampler.run(read_paths(campaign, states, trust), **budget)
