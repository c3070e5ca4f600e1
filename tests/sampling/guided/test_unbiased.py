"""Short runs against plain dynamics. benchmarks/guided_unbiased.py makes the same ones longer."""

import pytest

from benchmarks.reference.channels import CASES, compute_reference_ensemble

MAX_Z_SCORE = 3.5  # standard errors


@pytest.mark.parametrize("name", CASES)
def test_lengths_and_channels_agree_with_plain_dynamics(name):
    results = CASES[name].compare(n_chains=100 if name == "trained" else 40, n_steps=8)
    # Paths of over 10 frames are too rare in so short a run to have an error bar.
    assert (results["z"].drop("over 10", level=1).abs() < MAX_Z_SCORE).all(), results


def test_comparison_fails_without_weight_ratio():
    results = CASES["trained"].with_options(with_ratio=False).compare(n_chains=100, n_steps=8)
    assert results["z"]["active", "length"] > MAX_Z_SCORE


def test_max_length_excludes_many_reference_paths():
    assert len(compute_reference_ensemble(2.0, CASES["capped"].max_length)) < 0.7 * len(
        compute_reference_ensemble(2.0)
    )
