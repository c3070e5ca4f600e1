"""The domain types: shots, committor data, path frames and umbrella samples."""
