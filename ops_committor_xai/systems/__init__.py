"""Ready-made systems for demos, examples, tests and benchmarks."""
