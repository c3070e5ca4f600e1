"""The default committor model: a sparse linear term and a small network, selected by evidence."""
