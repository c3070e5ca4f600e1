"""Serialization of torch modules as plain data, through an allow-list of layer types."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from ops_committor_xai.models.networks import Stereographic, Sum, UnitNorm

# Each layer type, with the attributes that are also its constructor's keywords.
_LAYER_OPTIONS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.Linear: ("in_features", "out_features", "bias"),
    nn.Conv1d: (
        *("in_channels", "out_channels", "kernel_size", "stride", "padding"),
        *("dilation", "groups", "padding_mode", "bias"),
    ),
    nn.AvgPool1d: ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"),
    nn.MaxPool1d: ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    nn.Flatten: ("start_dim", "end_dim"),
    nn.Unflatten: ("dim", "unflattened_size"),
    nn.Dropout: ("p",),
    nn.AlphaDropout: ("p",),
    nn.LeakyReLU: ("negative_slope",),
    nn.ELU: ("alpha",),
    nn.GELU: ("approximate",),
    nn.Softplus: ("beta", "threshold"),
    nn.Softmax: ("dim",),
    **dict.fromkeys((nn.Identity, nn.ReLU, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Tanh), ()),
    **dict.fromkeys((UnitNorm, Stereographic), ()),
}
_CONTAINERS = (nn.Sequential, Sum)
_TYPES_BY_NAME = {layer.__name__: layer for layer in (*_LAYER_OPTIONS, *_CONTAINERS)}


class MissingModuleError(ValueError):
    """A model uses a custom torch module, and no matching instance was passed."""


def serialize_module(module: nn.Module) -> dict[str, Any]:
    """Serialize the layers and weights of ``module``. Custom types are stored by name."""
    layer_type = type(module)
    if layer_type in _CONTAINERS:
        parts = module.branches if isinstance(module, Sum) else cast("nn.Sequential", module)
        return {"type": layer_type.__name__, "parts": [serialize_module(part) for part in parts]}
    weights = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
    if layer_type not in _LAYER_OPTIONS:
        return {"own_type": layer_type.__name__, "weights": weights}
    options = {name: getattr(module, name) for name in _LAYER_OPTIONS[layer_type]}
    if "bias" in options:
        options["bias"] = options["bias"] is not None
    return {"type": layer_type.__name__, "options": options, "weights": weights}


def deserialize_module(
    description: dict[str, Any], custom_modules: Iterable[nn.Module] = ()
) -> nn.Module:
    """Deserialize a module. Custom types are copied from ``custom_modules``."""
    if "parts" in description:
        parts = [deserialize_module(part, custom_modules) for part in description["parts"]]
        return _TYPES_BY_NAME[description["type"]](*parts).eval()
    weights = {name: torch.from_numpy(np.array(v)) for name, v in description["weights"].items()}
    if "own_type" in description:
        return _restore_custom_module(description["own_type"], weights, custom_modules)
    layer_type = _TYPES_BY_NAME[description["type"]]
    # On the meta device, sizes in a damaged file allocate nothing and no random number is drawn.
    options = {name: description["options"][name] for name in _LAYER_OPTIONS[layer_type]}
    module = layer_type(**options, **({"device": "meta"} if "bias" in options else {}))
    module.load_state_dict(weights, assign=True)
    return module.eval()


def separate_modules(objects: object) -> tuple[list[nn.Module], list[Any] | dict[str, Any]]:
    """Split the ``cvs`` argument of a loader into torch modules and CVs."""
    if isinstance(objects, Mapping):
        cvs = {name: item for name, item in objects.items() if not isinstance(item, nn.Module)}
        return separate_modules(list(objects.values()))[0], cvs
    items = objects if isinstance(objects, list | tuple) else [] if objects is None else [objects]
    modules = [item for item in items if isinstance(item, nn.Module)]
    return modules, [item for item in items if not isinstance(item, nn.Module)]


def _restore_custom_module(
    name: str, weights: dict[str, torch.Tensor], custom_modules: Iterable[nn.Module]
) -> nn.Module:
    candidates = (submodule for root in custom_modules for submodule in root.modules())
    for candidate in candidates:
        shapes = {key: value.shape for key, value in candidate.state_dict().items()}
        if type(candidate).__name__ == name and shapes == {k: v.shape for k, v in weights.items()}:
            module = copy.deepcopy(candidate).cpu()
            module.load_state_dict(weights)
            return module.eval()
    raise MissingModuleError(
        f"This model uses your own torch module {name}, and model files hold no code. Pass an "
        f"instance of the same size, as in cvs=[{name}(...)], to receive the saved weights."
    )
