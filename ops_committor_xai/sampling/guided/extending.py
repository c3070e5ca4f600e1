"""Extending a stored campaign with guided shooting, in a new file."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import openpathsampling as paths
from openpathsampling.engines.openmm.engine import OpenMMEngine

from ops_committor_xai.cvs.features import FeaturesLike
from ops_committor_xai.data.dynamics import Dynamics, get_thermostat_temperature
from ops_committor_xai.io.campaign_setup import has_complete_step
from ops_committor_xai.io.ops.modifiers import convert_to_temperature
from ops_committor_xai.io.ops.opening import get_file_path
from ops_committor_xai.sampling.collector.shooter import initialize_engine
from ops_committor_xai.sampling.guided.campaign import (
    Campaign,
    create_run_state,
    load_campaign,
    restore_run_state,
    was_guided,
)
from ops_committor_xai.sampling.guided.hook import CommittorTrainingHook, attach_logbook
from ops_committor_xai.sampling.guided.logbook import get_logbook_path
from ops_committor_xai.sampling.guided.output_file import (
    has_lost_steps,
    remove_abandoned_file,
    resolve_output_path,
)
from ops_committor_xai.sampling.guided.running import create_storage, run_steps
from ops_committor_xai.sampling.guided.scheme import GuidedShootingMoveScheme
from ops_committor_xai.sampling.guided.selector import CommittorSelector
from ops_committor_xai.sampling.guided.summary import GuidedSummary
from ops_committor_xai.utils.display import DisplayMixin
from ops_committor_xai.utils.exceptions import IncompatibleDataError, InsufficientDataError
from ops_committor_xai.utils.full_disk import DiskFullError, detect_full_disk
from ops_committor_xai.utils.progress import emit_warning, log_info
from ops_committor_xai.utils.run_records import RunRecord
from ops_committor_xai.utils.types import FilePath
from ops_committor_xai.utils.units import strip_units

if TYPE_CHECKING:
    from ops_committor_xai.models.committor.model import CommittorModel


@dataclass(frozen=True, repr=False)
class Extension(DisplayMixin):
    """The result of `extend_campaign`.

    Attributes
    ----------
    path : pathlib.Path
        The new file.
    first_step, last_step : int
        Numbers of its first and last step.
    model : CommittorModel or None
        The final model, or None if there were too few shots to train one.
    summary : GuidedSummary
        Statistics of the new shots.
    """

    path: Path
    first_step: int
    last_step: int
    model: CommittorModel | None
    summary: GuidedSummary

    def _get_display_parts(self) -> list[str]:
        steps = f"Steps {self.first_step:,} to {self.last_step:,}"
        return [f"{steps} are in {self.path}. {self.summary}"]


def extend_campaign(
    path: FilePath,
    n_steps: int,
    out: FilePath | None = None,
    *,
    features: FeaturesLike | None = None,
    model: CommittorModel | None = None,
    states: Sequence[paths.Volume] | None = None,
    freeze: bool | None = None,
    restart: bool = False,
    platform: str | None = None,
    trust: bool = False,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Extension:
    """Continue a TPS campaign from its last path and step number, with guided shooting.

    The first model is trained on the campaign's shots. If the campaign was guided before, whether
    finished or killed, its model, shots and options are reused. The campaign's file is not
    modified.

    Parameters
    ----------
    path : path
        A ``.nc`` or ``.db`` file.
    n_steps : int
        Number of steps to add.
    out : path, optional
        File for the new steps, in the same format. The default for ``tps.nc`` is ``tps_part2.nc``.
    features : FeaturesLike, optional
        Inputs of the model. By default those of ``model``, or else chosen from the topology and the
        campaign.
    model : CommittorModel, optional
        Initial model.
    states : sequence of Volume, optional
        Definitions that replace the stored states, so that their stored code is not loaded.
    freeze : bool, optional
        Whether the model stays fixed, for production. By default as in the last run.
    restart : bool
        Whether to discard a stored model and its shots, and learn anew from the shots in ``path``.
    platform : str, optional
        OpenMM platform. By default the stored one, or else the fastest with the stored properties.
    trust : bool
        Whether code stored in the file may run. States on user-defined functions require it.
    seed : int, optional
        Seed of the shooting points, velocities, noise and training.
    progress : bool
        Whether to show progress.
    **options
        Keywords of `GuidedShootingMoveScheme`. An engine without a thermostat requires
        ``temperature``.

    Returns
    -------
    Extension
        The new file, the final model and the statistics of the new shots.

    Raises
    ------
    FileExistsError
        If ``out`` exists, unless the same call left it without a step.
    UnsupportedSourceError
        If ``path`` has no finished path sampling step.
    InsufficientDataError
        If ``freeze`` is true and there are too few shots to train a model.

    Examples
    --------
    >>> extension = ocx.extend_campaign("tps.nc", 500)
    >>> model = extension.model
    """
    if n_steps < 1:
        raise ValueError(f"n_steps= (--steps) must be at least 1, got {n_steps}.")
    source = get_file_path(path)
    output_path = resolve_output_path(source, out)
    campaign = load_campaign(output_path if has_lost_steps(output_path) else source, states, trust)
    setup, origin = campaign.setup, campaign.store.header["origin"] if campaign.store else {}
    if not (campaign.store or restart or model or freeze is not None) and was_guided(campaign.path):
        raise FileNotFoundError(
            f"{source} was guided, but its model and options are not in it. Put "
            f"{get_logbook_path(source).name} next to it. Without that file, repeat the options "
            "and pass model= (--model) or restart=True (--restart)."
        )
    _check_ensemble(campaign, origin.get("options", {}).get("temperature"), options)
    options = {**origin.get("options", {}), **options}
    if campaign.store and not restart:
        logbook = restore_run_state(campaign, features, trust, progress)
    else:
        features = model.features if features is None and model is not None else features
        logbook = create_run_state(campaign, features, states, trust, progress)
    logbook.origin["extends"] = os.path.relpath(campaign.path, output_path.parent)
    logbook.origin["run"] = vars(RunRecord(setup.step, setup.step + n_steps))
    logbook.origin["first_step"] = setup.step + 1

    # The same seed must not repeat the random numbers of an earlier part.
    seeds = np.random.default_rng(None if seed is None else [seed, setup.step])
    selector_seed, scheme_seed, dynamics_seed = seeds.integers(1, 2**31, size=3).tolist()
    selector_options = origin.get("selector", {})
    selector = CommittorSelector(
        logbook.features, states=setup.states, seed=selector_seed, **selector_options
    )
    selector.logbook = logbook
    if model is not None:
        selector.model = model
    scheme = GuidedShootingMoveScheme(
        setup.network, selector, setup.engine, seed=scheme_seed, **options
    )
    if isinstance(setup.engine, OpenMMEngine):
        # A stored seed would replay the noise that the campaign began with.
        initialize_engine(setup.engine, Dynamics.from_engine(setup.engine, platform), dynamics_seed)
    hook = CommittorTrainingHook(selector, seed=seed, progress=progress)
    if logbook.model is None and len(logbook):
        hook.retrain(validate=bool(freeze))
    if freeze is not None:
        hook.freeze(freeze)
    if logbook.schedule.frozen and logbook.model is None:
        raise InsufficientDataError(
            f"{source} has too few shots to train a model that could be frozen. Extend it with "
            "freeze=False (--learn) first, or pass model= (--model)."
        )

    log_info(f"Writing steps {setup.step + 1:,} onward to {output_path}.", show=progress)
    sampler = paths.PathSampling(None, scheme, setup.active, initialize=False)
    sampler.step = setup.step
    sampler.attach_hook(hook)
    remove_abandoned_file(output_path)
    with _explain_interruption(output_path), detect_full_disk(output_path), closing(logbook):
        # The logbook comes first, since it identifies a file that a kill leaves incomplete.
        attach_logbook(selector, sampler, output_path)
        with create_storage(output_path, setup) as sampler.storage:
            run_steps(sampler, n_steps, seed=dynamics_seed, progress=progress)
    return Extension(
        output_path, setup.step + 1, sampler.step, selector.model, hook.summary(n_steps)
    )


@contextmanager
def _explain_interruption(output_path: Path) -> Iterator[None]:
    """Say how to resume after Ctrl-C or a full disk, and remove a file that got no step."""
    try:
        yield
    except BaseException as error:
        if has_complete_step(output_path):
            hint = f"The finished steps are in {output_path}. To resume, extend that file."
            error.resume_path = output_path  # type: ignore[attr-defined]
        else:
            hint = "No step was saved. To resume, repeat the call."
            if not has_lost_steps(output_path):
                remove_abandoned_file(output_path)
                get_logbook_path(output_path).unlink(missing_ok=True)
        if isinstance(error, KeyboardInterrupt | DiskFullError):
            error.args = (" ".join([*map(str, error.args), hint]),)
        raise


def _check_ensemble(
    campaign: Campaign, stored_temperature: float | None, options: dict[str, Any]
) -> None:
    setup, temperature = campaign.setup, options.get("temperature", stored_temperature)
    earlier = stored_temperature or convert_to_temperature(getattr(setup.randomizer, "beta", None))
    if (
        earlier
        and temperature
        and not math.isclose(earlier, strip_units(temperature), rel_tol=1e-4)
    ):
        raise IncompatibleDataError(
            f"temperature= (--temperature) is {temperature}, but the shots of {campaign.path} have "
            f"velocities at {earlier:.6g}. Another temperature is another path ensemble: pass "
            "that of the campaign, or start a new one."
        )
    if get_thermostat_temperature(setup.engine) is not None:
        return
    if temperature is None:
        raise ValueError(
            f"The engine of {campaign.path} has no thermostat, so it samples at constant energy. "
            "Guided shooting draws fresh velocities, and so samples the canonical ensemble. If "
            "that is intended, pass temperature= (--temperature), in K."
        )
    if not isinstance(setup.randomizer, paths.RandomVelocities):
        emit_warning(
            "The earlier steps are at constant energy and the new ones at constant temperature. "
            "Do not pool their paths, and discard the first new steps as equilibration."
        )
