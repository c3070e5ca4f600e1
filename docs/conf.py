"""Sphinx configuration. The API reference is generated from the docstrings."""

from importlib.metadata import version as get_version

project = "ops_committor_xai"
release = get_version(project)
copyright = "the ops_committor_xai developers"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
html_theme = "furo"

default_role = "py:obj"
myst_heading_anchors = 3
napoleon_google_docstring = False
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings give the types.
suppress_warnings = ["ref.python"]  # Attributes of several classes share a name.
