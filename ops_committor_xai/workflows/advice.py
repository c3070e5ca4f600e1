"""The next command for inputs that lack shots. Lower layers only state what is missing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ops_committor_xai.io.ops.opening import get_file_path
from ops_committor_xai.io.shot_file import is_shot_file
from ops_committor_xai.io.source_types import CampaignSource, ShotsSource, Source
from ops_committor_xai.utils.commands import format_command, get_invocation
from ops_committor_xai.utils.types import FilePath

RUN_SHOT_FILE = "run.shots"
_DEFAULT_HOURS = 1.0


def advise_collection(
    sources: Sequence[Source], output_directory: FilePath, options: Mapping[str, object]
) -> str:
    """Name the command that supplies more shots, or return "" if ``sources`` have no engine.

    ``options`` are the flags that ``analyze`` and ``run`` share, with their values.
    """
    files = [_get_path(source) for source in sources]
    campaigns = [get_file_path(s.campaign) for s in sources if isinstance(s, CampaignSource)]
    if not campaigns or None in files:
        return ""
    inputs = [file for file in files if file]
    run_file = Path(output_directory) / RUN_SHOT_FILE
    options = {"--out": output_directory, **options}
    used_files = {file.resolve() for file in inputs}
    omitted_files = [
        file
        for file in (*(campaign.with_suffix(".shots") for campaign in campaigns), run_file)
        if is_shot_file(file) and file.resolve() not in used_files
    ]
    if omitted_files:
        command = format_command("analyze", [*inputs, *omitted_files], options)
        return f"{omitted_files[0]} has shots that are not among the inputs. Add them: `{command}`"
    inputs = [file for file in inputs if file.resolve() != run_file.resolve()]
    command = format_command("run", inputs, {**options, "--hours": _DEFAULT_HOURS})
    return f"To collect the missing shots and report again: `{command}`"


def format_continuation(hours: float) -> str:
    """Format the command or call that continues a run whose budget of ``hours`` was too small."""
    invocation = get_invocation()
    command = invocation and invocation.apply_option("--hours", [f"{2 * hours:g}"])
    return str(command or f"collect_and_analyze(..., hours={2 * hours:g})")


def _get_path(source: Source) -> Path | None:
    if isinstance(source, CampaignSource):
        return get_file_path(source.campaign)
    return source.path if isinstance(source, ShotsSource) else None
