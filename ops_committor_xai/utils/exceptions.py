"""Exceptions for expected conditions.

A message names a parameter that has a command-line flag in both forms: ``trust=True (--trust)``.
"""


class InsufficientDataError(ValueError):
    """There are too few shots, frames or independent blocks for the requested result."""


class IncompatibleDataError(ValueError):
    """Inputs that are used together differ in their states, topology, features or dynamics."""


class UnsupportedSourceError(TypeError, ValueError):
    """A source does not contain what the call needs, such as shots or coordinates."""


class CorruptFileError(ValueError):
    """A file, or a definition stored in one, is damaged or truncated."""


class UnsupportedVersionError(ValueError):
    """A file has a format version of a later release."""


class UntrustedCodeError(ValueError):
    """The result requires code that is stored in a file, and ``trust`` is false."""


class UnstableDynamicsError(ValueError):
    """The dynamics from a configuration became numerically unstable."""
