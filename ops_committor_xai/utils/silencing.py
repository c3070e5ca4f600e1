"""Suppressing the warnings and log records of libraries. Only the standard library is imported."""

import ctypes
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Discard warnings, and log records up to the WARNING level, for the duration of the block.

    ``warnings.catch_warnings`` would also discard the filters that libraries add when imported.
    """
    show_warning, disabled_level = warnings.showwarning, logging.root.manager.disable
    warnings.showwarning = lambda *_args, **_kwargs: None
    logging.disable(max(disabled_level, logging.WARNING))
    try:
        yield
    finally:
        warnings.showwarning = show_warning
        logging.disable(disabled_level)


@contextmanager
def suppress_c_stdout() -> Iterator[None]:
    """Discard the header that MDTraj's DCD reader prints from C, bypassing ``sys.stdout``."""
    if os.name != "posix":
        yield
        return
    flush = ctypes.CDLL(None).fflush
    sys.stdout.flush()
    flush(None)
    with Path(os.devnull).open("w") as null_file, os.fdopen(os.dup(1), "w") as saved_stdout:
        os.dup2(null_file.fileno(), 1)
        try:
            yield
        finally:
            flush(None)
            os.dup2(saved_stdout.fileno(), 1)
