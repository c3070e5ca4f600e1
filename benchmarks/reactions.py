"""Explain a cluster rearrangement and a binding reaction from shots, with default settings."""

import sys

import ops_committor_xai as ocx
from benchmarks.reference.reactions import collect_binding_shots, collect_lj7_shots

REACTIONS = {"lj7": collect_lj7_shots, "binding": collect_binding_shots}


def main():
    for name in sys.argv[1:] or REACTIONS:
        shots, order_parameter = REACTIONS[name]()
        print(name, shots, flush=True)
        analysis = ocx.analyze(shots, relaxation=False, progress=False)
        print(
            analysis, ocx.validate(shots, [analysis.model, order_parameter]), sep="\n", flush=True
        )


if __name__ == "__main__":
    main()
