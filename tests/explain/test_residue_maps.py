import numpy as np
import pandas as pd
import pytest

import ops_committor_xai as ocx
from ops_committor_xai.frames.residue_ranges import select_site
from ops_committor_xai.systems.planted import villin


@pytest.fixture(scope="module")
def two_chains():
    """Two chains without IDs and with overlapping numbers. The second is the whole protein."""
    protein = villin()
    fragment = protein.atom_slice(protein.topology.select("resSeq 6 to 35"))
    for residue in fragment.topology.residues:
        residue.resSeq -= 5
    return fragment.stack(protein)


@pytest.fixture(scope="module")
def gpcrdb():
    residues = list(villin().topology.residues)
    return pd.DataFrame(
        {
            "protein_segment": ["TM1" if r.resSeq <= 20 else "ICL1" for r in residues],
            "AAresSeq": [f"{r.code}{r.resSeq}" for r in residues],
            "BW": [round(1.4 + r.resSeq / 100, 2) if r.resSeq <= 20 else None for r in residues],
        }
    )


@pytest.mark.parametrize("name", ["table.xlsx", "table.csv"])
def test_residue_table_numbers_only_matching_chain(two_chains, gpcrdb, tmp_path, name):
    if name.endswith("xlsx"):
        gpcrdb.to_excel(tmp_path / name)
    else:
        gpcrdb.to_csv(tmp_path / name, sep=";", decimal=",", index=False)
    table = ocx.residue_table(two_chains, gpcrdb=tmp_path / name)
    assert table.loc["B:PHE10", ["region", "bw"]].tolist() == ["TM1", "1.50"]
    assert table.loc["B:PHE35", ["region", "bw"]].tolist() == ["ICL1", ""]
    assert set(table.query("chain == 'A'")["region"]) == {"other"}


def test_residue_table_rejects_table_of_other_receptor(two_chains, gpcrdb, tmp_path):
    gpcrdb.assign(AAresSeq=[f"W{i}" for i in range(1, 36)]).to_csv(tmp_path / "table.csv")
    with pytest.raises(ValueError, match="No chain matches"):
        ocx.residue_table(two_chains, gpcrdb=tmp_path / "table.csv")


def test_residue_table_accepts_ranges_and_selections(two_chains):
    table = ocx.residue_table(two_chains, regions={"ends": "B:1-3, B:35", "ring": "resname TRP"})
    assert table.query("region == 'ends'")["number"].tolist() == [1, 2, 3, 35]
    assert table.query("region == 'ring'").index.tolist() == ["A:TRP18", "B:TRP23"]
    with pytest.raises(ValueError, match="as in A:1-3"):
        ocx.residue_table(two_chains, regions={"end": "1-3"})
    with pytest.raises(ValueError, match=r"'lid'.*holds no residue"):
        ocx.residue_table(two_chains, regions={"lid": "122-159"})


def test_residue_positions_selects_chain_without_id(two_chains):
    cv = ocx.residue_positions(two_chains, "B:10-12", align="B:1-20")
    assert [column.group for column in cv.columns[::3]] == ["B:PHE10", "B:GLY11", "B:MET12"]
    assert str(two_chains.topology.atom(select_site(two_chains.topology, "B:10"))) == "PHE10-CA"


def test_residue_table_finds_three_villin_helices():
    regions = set(ocx.residue_table(villin())["region"]) - {"other"}
    assert len(regions) == 3


def test_residue_maps_find_planted_residues_with_all_methods(classifier, planted_data, moving):
    residues = ocx.residue_table(villin().topology, regions={"moving": "13-15"})
    maps = ocx.residue_maps(ocx.Explainer(classifier, planted_data[0], progress=False), residues)
    planted = set(residues.index[moving])
    for method in ("shap", "lime", "lrp", "saliency"):
        for name in ("left", "right"):
            assert set(maps.get_mean_attributions(method)[name].nlargest(3).index) == planted
    assert planted <= set(maps.consensus().common)
    assert maps.regions.index[0] == "moving"
    np.testing.assert_allclose(
        maps.regions["sum left"].sum(), maps.get_mean_attributions()["left"].sum()
    )
