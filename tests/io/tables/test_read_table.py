import zipfile

import numpy as np
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.io.tables import cells
from ops_committor_xai.io.tables.cells import read_dataframe

NAMES = ["r", "phi", "size"]


def make_table(seed=0, rows=30):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 2)).round(4), columns=NAMES[:2])
    table["size"] = rng.integers(5, 3000, rows)
    table["n_B"] = rng.integers(0, 4, rows)
    table.insert(3, "n_A", 3 - table["n_B"])
    return table


TABLE = make_table()


def write_and_read_table(tmp_path, text, name="table.csv", **options):
    path = tmp_path / name
    path.write_bytes(text.encode())
    return ocx.read_table(path, **options)


def assert_matches_table(data, table=TABLE):
    assert [name.lower() for name in data.names] == NAMES
    np.testing.assert_allclose(data.x, table[NAMES])
    np.testing.assert_array_equal(data.counts, table[["n_A", "n_B"]])


@pytest.mark.parametrize("seed", range(150))
def test_read_table_parses_dialect_variants(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = make_table(seed, rows=rng.integers(3, 40))
    separator = rng.choice([",", ", ", ";", "\t", " ", "   ", "|"])
    decimal_comma = "," not in separator and rng.random() < 0.4
    rows = [[f"{value:g}" for value in row] for row in table.to_numpy()]
    rows = [[cell.replace(".", ",") if decimal_comma else cell for cell in row] for row in rows]
    header = [name.upper() if seed % 3 == 0 else name for name in table]
    if rng.random() < 0.3:
        header = ["frame", *header]
        rows = [[str(10 * i), *row] for i, row in enumerate(rows)]
    ending = separator if rng.random() < 0.2 else ""
    lines = [separator.join(row) + ending for row in rows]
    for extra in ("", "   ", "# restarted here, after 3 days"):
        if rng.random() < 0.4:
            lines.insert(rng.integers(len(lines) + 1), extra)
    lines = [line for i, line in enumerate(lines) if i or not line.startswith("#")]
    lines.insert(0, rng.choice(["", "# "]) + separator.join(header))
    if rng.random() < 0.4:
        lines[:0] = ["Shots of run 7", ""]
    text = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n", "\r"]).join(lines)
    assert_matches_table(write_and_read_table(tmp_path, text), table)


@pytest.mark.parametrize("seed", range(100))
def test_read_table_parses_or_rejects_corrupt_text(tmp_path, seed):
    rng = np.random.default_rng(seed)
    text = list(TABLE.to_csv(index=False, sep=rng.choice(list(",; \t")))[: rng.integers(1, 500)])
    for _ in range(rng.integers(1, 12)):
        text[rng.integers(len(text))] = rng.choice(list(',;"\n\t #@|.-eA\0'))
    try:
        data = write_and_read_table(tmp_path, "".join(text))
    except ValueError as error:
        assert "table.csv" in str(error)
    else:
        assert np.isfinite(data.x).all()


def test_read_table_parses_colvar_and_xvg(tmp_path):
    body = TABLE.set_axis(np.arange(30) * 0.5).to_csv(sep=" ", header=False)
    colvar = "#! FIELDS time r phi size n_A n_B\n#! SET min_phi -pi\n"
    assert_matches_table(write_and_read_table(tmp_path, colvar + body, "COLVAR"))
    legends = "".join(f'@ s{i} legend "{name}"\n' for i, name in enumerate(TABLE))
    xvg = f'# gmx\n@    title "Shots"\n@    xaxis  label "Time (ps)"\n{legends}'
    assert_matches_table(write_and_read_table(tmp_path, xvg + body, "shots.xvg"))
    with pytest.raises(ValueError, match="FIELDS change in line 33"):
        write_and_read_table(
            tmp_path, colvar + body + colvar.replace("r phi", "phi r") + body, "COLVAR"
        )


def test_read_table_skips_spreadsheet_title_and_margin(tmp_path):
    path = tmp_path / "shots.xlsx"
    with pd.ExcelWriter(path) as workbook:
        TABLE.to_excel(workbook, sheet_name="run 1", startrow=3, startcol=2)
        workbook.sheets["run 1"]["A1"] = "Committor shots"
    assert_matches_table(ocx.read_table(path))
    with pd.ExcelWriter(path, mode="a") as workbook:
        make_table(1).to_excel(workbook, sheet_name="run 2")
    with pytest.raises(ValueError, match=r"run 1.*run 2.*sheet="):
        ocx.read_table(path)
    assert_matches_table(ocx.read_table(path, sheet="run 2"), make_table(1))


def test_read_table_parses_npz(tmp_path):
    path = tmp_path / "shots.npz"
    x, counts = TABLE[NAMES].to_numpy(), TABLE[["n_A", "n_B"]].to_numpy()
    np.savez(path, x=x, counts=counts, names=NAMES)
    assert_matches_table(ocx.read_table(path))
    np.savez(path, **TABLE)
    assert_matches_table(ocx.read_table(path))
    np.savez(path, hot=x, hot_shots=counts, cold=x[:9], cold_shots=counts[:9])
    with pytest.raises(ValueError, match=r"cold \(9, 3\).*counts="):
        ocx.read_table(path)
    np.testing.assert_array_equal(ocx.read_table(path, counts="cold_shots").x, x[:9])
    np.savez(path, x=np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="pickled"):
        ocx.read_table(path)


def test_read_table_outcome_formats_agree(tmp_path):
    fractions = TABLE[NAMES].assign(p_B=(TABLE["n_B"] / 3).round(2))
    assert_matches_table(write_and_read_table(tmp_path, fractions.assign(n_shots=3).to_csv()))
    assert_matches_table(write_and_read_table(tmp_path, fractions.to_csv(), shots=3))
    with pytest.raises(ValueError, match="how many shots"):
        write_and_read_table(tmp_path, fractions.to_csv())
    shots = TABLE.loc[TABLE.index.repeat(3)]
    to_b = np.tile(np.arange(3), 30) < shots["n_B"]
    for labels in (np.where(to_b, "B", "a"), to_b.astype(int), to_b):
        assert_matches_table(
            write_and_read_table(tmp_path, shots[NAMES].assign(outcome=labels).to_csv(index=False))
        )
    named = shots[NAMES].assign(end=np.where(to_b, "bound", "free")).to_csv(index=False)
    data = write_and_read_table(tmp_path, named, label="end", states=["free", "bound"])
    assert_matches_table(data)
    assert data.state_names == ("free", "bound")


def test_read_table_excludes_index_columns_and_outcome_copies(tmp_path):
    p = TABLE["n_B"] / 3
    extras = {
        "Time (ps)": np.arange(30) * 0.2,
        "counter": np.arange(1, 31),
        "percent": (100 * p).round(1),
        "odds": np.log((p + 0.1) / (1.1 - p)),
        "file": [f"{i}_shot.dcd" for i in range(30)],
        "path": np.arange(30) // 2 * 7,
    }
    text = TABLE.assign(**extras).to_csv()
    data = write_and_read_table(tmp_path, text)
    assert_matches_table(data)
    assert all(name in " ".join(data.notes) for name in extras)
    np.testing.assert_array_equal(data.blocks, np.arange(30) // 2)
    assert write_and_read_table(tmp_path, text, features=["time", "r"]).names == ["Time (ps)", "r"]


def test_read_table_keeps_bridging_water_and_temperature_columns(tmp_path):
    text = TABLE.assign(N_B=TABLE["r"] ** 2, T=[270, 280] * 15).to_csv(index=False)
    assert write_and_read_table(tmp_path, text).names == [*NAMES, "N_B", "T"]


def test_read_table_infers_blocks_and_passes_on_pairs(tmp_path):
    table = make_table(rows=100).assign(n_A=1, n_B=1)
    text = pd.concat([table, table[:1]]).to_csv(index=False)
    for pairs in (None, True, False):
        data = write_and_read_table(tmp_path, text, pairs=pairs)
        expected = ocx.CommittorData(data.x, data.counts, pairs=pairs)
        for attribute in ("blocks", "pairs", "pairing"):
            np.testing.assert_array_equal(getattr(data, attribute), getattr(expected, attribute))
    assert data.blocks[0] == data.blocks[-1]


def test_read_table_rejects_short_header(tmp_path):
    rows = TABLE[["n_A", "n_B", *NAMES]].to_csv(sep=" ", header=False, index=False)
    text = "# frame, r, phi, size\n" + rows
    with pytest.raises(ValueError, match=r"line 1 has 4 names.*5 columns"):
        write_and_read_table(tmp_path, text)
    assert_matches_table(write_and_read_table(tmp_path, text, names=["n_A", "n_B", ...]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0.1;oops;7;1;2", r"'phi' holds 'oops' in line 2"),
        ("#DIV/0!;0.2;7;1;2", r"'r' holds '#DIV/0!' in line 2"),
        ("0.1;;7;1;2", r"'phi' is empty or NaN in line 2"),
        ("0.1;0.2;7;1", r"line 2 has 4 cells"),
        ("0.1;0.2;7;-1;2", r"'n_A' is negative in line 2"),
        ("0.1;0.2;1,234;1;2", r"'1,234' in line 2.*decimals or thousands"),
        ("0,1;0,2;7;1;2", r"both '0,1' in line 2"),
    ],
)
def test_read_table_reports_line_of_invalid_cell(tmp_path, row, message):
    lines = TABLE.to_csv(sep=";", index=False).splitlines()
    with pytest.raises(ValueError, match=message):
        write_and_read_table(tmp_path, "\n".join([lines[0], row, *lines[1:]]))


def test_read_dataframe_parses_text_cells_and_single_columns(tmp_path):
    path = tmp_path / "list.txt"
    path.write_text("residue,BW\nR131,3.50\nL272,6.34\nM1,\n")
    assert read_dataframe(path, text=True)["BW"].tolist() == ["3.50", "6.34", ""]
    for header in ("", "state\n"):
        path.write_text(header + "open\n" * 5 + "half\n" * 2 + "closed\n" * 9)
        assert len(read_dataframe(path)) == 16


def test_read_table_rejects_oversized_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(20_000))
    with pytest.raises(ValueError, match="a table may hold"):
        ocx.read_table(tmp_path / "big.npz")


def test_read_dataframe_finds_text_header_by_known_name(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("State of each frame\n\nLabel\nhalf open\nclosed\nhalf open\n")
    table = read_dataframe(path, text=True, known_names={"label", "state"})
    assert table["Label"].tolist() == ["half open", "closed", "half open"]


@pytest.mark.parametrize(("thousands", "mark"), [(",", "."), (".", ","), ("\xa0", ","), ("'", ".")])
def test_read_table_parses_unambiguous_thousands_separators(tmp_path, thousands, mark):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(30, 3)) * [1, 2000, 1e7]).round(2)
    translation = str.maketrans({",": thousands, ".": mark})
    lines = [
        ";".join(f"{value:,.2f}".translate(translation) for value in row) + ";1;2" for row in x
    ]
    file = tmp_path / "excel.csv"
    file.write_text("\n".join(["r;energy;total_energy;n_A;n_B", *lines]), encoding="utf-8")
    np.testing.assert_allclose(ocx.read_table(file).x, x, rtol=1e-12)
