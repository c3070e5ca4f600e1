"""Reading model files."""

from __future__ import annotations

import io
from pathlib import Path
from typing import BinaryIO

from ops_committor_xai.cvs.columns import Column
from ops_committor_xai.cvs.features import Features
from ops_committor_xai.models import archive, layers
from ops_committor_xai.models.classifier.model import ClassifierModel
from ops_committor_xai.models.committor.model import CommittorModel
from ops_committor_xai.models.cv import UserObjects
from ops_committor_xai.models.model import Model
from ops_committor_xai.models.relaxation.cv import RelaxationCV
from ops_committor_xai.models.scaling import Scaler
from ops_committor_xai.models.tsdar.model import TSDARModel
from ops_committor_xai.utils.types import FilePath

# The only classes that a file can name.
_MODEL_CLASSES: dict[str, type[Model]] = {
    model_class.kind: model_class for model_class in (CommittorModel, TSDARModel, ClassifierModel)
}
_FORMAT_ERRORS = (KeyError, IndexError, TypeError, AttributeError, RuntimeError, AssertionError)


def load_model(path: FilePath, cvs: UserObjects | None = None) -> Model:
    """Load a model that ``model.save`` wrote. No code from the file runs.

    Parameters
    ----------
    path : path
        The model file.
    cvs : list, optional
        The user-defined CVs and torch modules that the model uses. They are saved by name only.

    Returns
    -------
    CommittorModel, TSDARModel or ClassifierModel

    Raises
    ------
    CorruptFileError
        If the file is damaged, or is not a model file.
    UnsupportedVersionError
        If a later release wrote the file.

    Examples
    --------
    >>> model = ocx.load_model("model.ocx")
    >>> p_B = model.committor(frames)
    """
    with Path(path).expanduser().open("rb") as file:
        return _read_model(file, repr(str(path)), cvs)


def load_model_from_bytes(content: bytes, cvs: UserObjects | None = None) -> Model:
    """Load a model from the result of its ``to_bytes``."""
    return _read_model(io.BytesIO(content), "The stored model", cvs)


def _read_model(file: BinaryIO, label: str, cvs: UserObjects | None) -> Model:
    content = archive.unpack_archive(file, label)
    modules, user_cvs = layers.separate_modules(cvs)
    try:
        spec = content["features"]
        features = None if spec is None else Features.from_spec(spec, user_cvs)
        for cv in features.cvs if features else ():
            if isinstance(cv, RelaxationCV):
                cv.bind(user_cvs)
    except _FORMAT_ERRORS as error:
        raise archive.create_corrupt_file_error(label, repr(error)) from error
    try:
        model = _MODEL_CLASSES[content["kind"]].from_settings(
            content["settings"],
            columns=[Column(**column) for column in content["columns"]],
            scaler=Scaler(**content["scaler"]),
            network=content["network"] and layers.deserialize_module(content["network"], modules),
            members=[layers.deserialize_module(member, modules) for member in content["members"]],
            output_names=content["output_names"],
            background=content["background"],
            features=features,
            notes=content["notes"],
        )
        # Inconsistent parts must fail on loading, not on first use.
        model.compute_outputs(model.background[:1])
    except layers.MissingModuleError:
        raise
    except (*_FORMAT_ERRORS, ValueError) as error:
        raise archive.create_corrupt_file_error(label, repr(error)) from error
    return model
