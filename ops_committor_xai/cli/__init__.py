"""The ``committor-xai`` command."""
