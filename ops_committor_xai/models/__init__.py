"""Code that all learners share: scaling, networks, training, model files and the model CV.

Every model creates a `ModelCV`, and a stored `ModelCV` recreates its model. The CV therefore
depends only on the interfaces that it declares, and this module injects their implementation.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ops_committor_xai.models.cv import CVModel, ModelCV

if TYPE_CHECKING:
    from ops_committor_xai.models.cv import UserObjects


def _load_stored_model(content: bytes, cvs: UserObjects | None) -> CVModel:
    from ops_committor_xai.models.files import load_model_from_bytes  # Imports torch.

    return load_model_from_bytes(content, cvs)


ModelCV._model_loader = _load_stored_model
