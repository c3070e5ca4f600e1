"""Learn, explain and use reaction coordinates from OpenPathSampling campaigns.

The public names are listed in ``__init__.pyi``, and each loads on first use.
"""

import sys
from importlib.util import find_spec

import lazy_loader

import _ops_compatibility  # noqa: F401  (its .pth file is not processed outside site-packages)
from ops_committor_xai.utils.silencing import suppress_library_output

if find_spec("openpathsampling") is None:
    raise ModuleNotFoundError(
        "OpenPathSampling is not installed. Run: pip install --no-deps openpathsampling",
        name="openpathsampling",
    )

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# OPS finds a stored class by its name among those imported, so the CV classes load eagerly.
# That imports OPS, whose optional dependencies log banners.
with suppress_library_output():
    for _name in __all__:
        if _name.endswith("CV"):
            __getattr__(_name)

# A SimStore file names a CV's class by its module, which OPS imports. Version 0.1 wrote the keys.
_STORED_MODULE_NAMES = {"learning": "models", "learning.cv": "models.cv"}
for _stored, _current in _STORED_MODULE_NAMES.items():
    sys.modules[f"{__name__}.{_stored}"] = sys.modules[f"{__name__}.{_current}"]
