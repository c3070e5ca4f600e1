"""Complete workflows: `analyze`, the pipelines of the commands, the reports and the studies."""
