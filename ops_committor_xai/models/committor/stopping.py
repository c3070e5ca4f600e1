"""When to stop collecting, if the model is graded again after every batch of shots."""

from __future__ import annotations

from collections.abc import Sequence

from ops_committor_xai.models.committor.validation import Validation

# The grade compares an estimate with 0.10, which a worse model passes by chance if it is tested
# often enough. Stopping requires that the estimate's whole 95% interval is below this bound.
MAX_CONFIRMED_ERROR = 0.11
_MAX_PLATEAU_UNCERTAINTY = 0.005
_MIN_RELATIVE_IMPROVEMENT = 0.03


def is_confirmed_good(validation: Validation | None) -> bool:
    """Return whether the grade is ``good``, by a margin that repeated grading cannot explain."""
    if validation is None or validation.grade != "good":
        return False
    errors = (validation.error, validation.barrier_error)
    if any(error is None or error.interval[1] > MAX_CONFIRMED_ERROR for error in errors):
        return False
    # With more than two states, the last one need not have a barrier among the sampled frames.
    return validation.histogram is not None or len(validation.state_names) > 2


def is_error_precise(validation: Validation) -> bool:
    """Return whether the error near the barrier is known to within 0.005."""
    error = validation.barrier_error
    return error is not None and error.error <= _MAX_PLATEAU_UNCERTAINTY


def has_plateaued(validations: Sequence[Validation]) -> bool:
    """Return whether the last error is precise, and no lower than with half as many shots."""
    *earlier, last = validations
    if last.barrier_error is None or not is_error_precise(last):
        return False
    errors = [v.barrier_error for v in earlier if 2 * v.shots.sum() <= last.shots.sum()]
    if not errors or errors[-1] is None:
        return False
    return last.barrier_error.value > (1 - _MIN_RELATIVE_IMPROVEMENT) * errors[-1].value
