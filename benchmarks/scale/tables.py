"""Tables of shots, long and wide, in each format."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import ops_committor_xai as ocx
from benchmarks.scale.cases import register_case
from ops_committor_xai.frames.frames import Frames


def make_table(rows, columns):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, columns)).round(6)).add_prefix("x")
    n_b = rng.binomial(10, 0.5, rows)
    return table.assign(n_A=10 - n_b, n_B=n_b)


def write_colvar(table, path):
    np.savetxt(path, table, " %.6f", header=f"FIELDS {' '.join(table)}", comments="#! ")


def write_xvg(table, path):
    legends = "\n".join(f'@ s{k} legend "{name}"' for k, name in enumerate(table))
    np.savetxt(path, table.reset_index(), "%12.6f", header=legends, comments="")


def write_labels(table, path):
    labeled = table.drop(columns=["n_A", "n_B"]).assign(outcome=np.where(table.n_B > 5, "B", "A"))
    labeled.to_csv(path, sep="\t")


WRITERS = {
    "shots.csv": lambda table, path: table.to_csv(path, index=False),
    "decimal_commas.csv": lambda table, path: table.to_csv(path, sep=";", decimal=","),
    "labels.tsv": write_labels,
    "COLVAR": write_colvar,
    "shots.xvg": write_xvg,
    "shots.npz": lambda table, path: np.savez(
        path, x=table.iloc[:, :-2], counts=table.iloc[:, -2:]
    ),
    "shots.xlsx": lambda table, path: table.to_excel(path, index=False),
}


def prepare_read_table(name, rows, columns):
    WRITERS[name](make_table(rows, columns), Path(name))
    return lambda: ocx.read_table(name)


for name in WRITERS:
    rows = 2000 if name.endswith("xlsx") else 20_000
    register_case(f"read_table, {name}, 20 columns", rows, "rows")(
        partial(prepare_read_table, name, columns=20)
    )
for name in ("shots.csv", "shots.npz"):
    register_case(f"read_table, {name}, 3,000 rows", 300, "columns")(
        partial(prepare_read_table, name, 3000)
    )


@register_case("read_colvar, 20 fields", 20_000, "frames")
def prepare_read_colvar(rows):
    write_colvar(make_table(rows, 18), "COLVAR")
    frames = Frames(np.random.default_rng(0).random((rows, 22, 3), np.float32))
    return lambda: ocx.read_colvar("COLVAR", frames).compute(frames)
