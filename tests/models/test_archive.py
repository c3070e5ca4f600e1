import io
import json
import zipfile

import pytest

from ops_committor_xai.models import archive


@pytest.mark.parametrize("item", [b"[],", b"{},", b"0,"])
def test_unpack_archive_rejects_inflated_json_without_parsing(item, monkeypatch):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("model.json", b"[" + item * 3_000_000 + b"0]")
        file.writestr("arrays.bin", b"")
    monkeypatch.delattr(json, "loads")
    with pytest.raises(ValueError, match="over the limit"):
        archive.unpack_archive(packed, "model.ocx")


def test_unpack_archive_reads_model_with_many_columns():
    columns = [{"name": f"d[{i}]", "atoms": [i // 400, i % 400]} for i in range(120_000)]
    packed = io.BytesIO(archive.pack_archive({"columns": columns}))
    assert archive.unpack_archive(packed, "model.ocx")["columns"] == columns
