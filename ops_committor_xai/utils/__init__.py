"""General-purpose code without chemistry: files, processes, progress, display and error bars."""
