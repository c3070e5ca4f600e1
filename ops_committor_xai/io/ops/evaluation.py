"""Running the code stored in a trusted file in a subprocess, which isolates crashes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

from ops_committor_xai.io.ops.objects import ObjectBuilder, StoredSnapshots, UnbuildableObjectError
from ops_committor_xai.utils.subprocess_worker import SubprocessCrashError, SubprocessWorker

type Evaluation[Objects, Result] = Callable[[ObjectBuilder, Objects, StoredSnapshots], Result]


class TrustedEvaluator:
    """Evaluates stored objects on snapshots. The subprocess receives both, and opens no file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._worker = SubprocessWorker()

    def evaluate[Objects, Result](
        self,
        function: Evaluation[Objects, Result],
        objects: Objects,
        snapshots: StoredSnapshots,
        hint: str,
    ) -> Result:
        """Return ``function(builder, objects, snapshots)``. An error message ends in ``hint``."""
        try:
            task = f"running the code stored in {self._path}"
            return self._worker.call(_call_trusted, function, objects, snapshots, description=task)
        except UnbuildableObjectError:
            raise
        except Exception as error:
            cause = f"The code stored in {self._path} failed ({type(error).__name__}: {error})."
            raise ValueError(
                f"{error if isinstance(error, SubprocessCrashError) else cause} Stored code works "
                "only with the modules and the Python version that wrote it, and this is Python "
                f"{sys.version_info.major}.{sys.version_info.minor}. {hint}."
            ) from error

    def close(self) -> None:
        self._worker.close()


def _call_trusted[Objects, Result](
    function: Evaluation[Objects, Result], objects: Objects, snapshots: StoredSnapshots
) -> Result:
    return function(ObjectBuilder(trust=True), objects, snapshots)
