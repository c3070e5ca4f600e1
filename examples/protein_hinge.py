"""Which residues distinguish the open state of a small protein with a hinge?

    python examples/protein_hinge.py [--quick] [--out DIR]

It simulates a Cα model of villin whose last helix detaches reversibly, so the answer is known.
"""

import argparse
from pathlib import Path

import ops_committor_xai as ocx
from ops_committor_xai.systems.hinge import simulate_hinge

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="a short smoke test")
parser.add_argument("--out", type=Path, default=Path("protein_hinge"))
arguments = parser.parse_args()

runs = [simulate_hinge(400 if arguments.quick else 2000, seed) for seed in range(5)]
structure = runs[0][0]

# The classes are ranges of the distance between the first helix and the last.
distance = ocx.DistancesCV("opening", structure.topology, [("resSeq 10", "resSeq 33")])
classes = ocx.Thresholds(distance, [1.7, 2.4], ["closed", "intermediate", "open"])

# Superposing on the rigid part attributes the motion to the residues that move.
trainer = ocx.ClassifierTrainer([ocx.residue_positions(structure, align="resSeq 1 to 22")])
data, labels = trainer.read(runs, classes)
model = trainer.fit(data, labels)
print(model)

residues = ocx.residue_table(structure, regions={"body": "1-23", "last helix": "24-35"})
comparison = None if arguments.quick else trainer.compare(data, labels)
report = ocx.write_classifier_report(
    arguments.out, model, data, residues=residues, comparison=comparison
)
print(ocx.residue_maps(ocx.Explainer(model, data), residues).regions.round(2))
print(f"Report: {report}. Colored structure: {arguments.out / 'importance.pdb'}")
