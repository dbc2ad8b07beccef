import pytest

from rolloutd.table.names import FileName, is_data_file, own_folder, table_folder

LOG = "1a2add685fda2e01c444"


def test_a_name_is_parsed_and_given_back_with_its_variants():
    name = FileName.parse(f"{LOG}.0badf00d-000000000120.json")
    assert name == FileName(LOG, 120, "json", ("0badf00d",))
    assert str(name.with_variant("12345678")) == f"{LOG}.0badf00d.12345678-000000000120.json"
    assert FileName.parse(str(FileName(LOG, 10**15, "parquet"))).first_row == 10**15


@pytest.mark.parametrize(
    ("name", "is_ours", "is_data"),
    [
        (f"{LOG}-000000000000.parquet", True, True),
        (f"{LOG}-000000000000.json", True, True),
        ("renamed.parquet", False, True),
        (".hidden.parquet", False, False),
        ("notes.json", False, False),
        (f"{LOG}-0.json", False, False),
        (f"{LOG}-000000000000.csv", False, False),
        (f"{LOG}-000000000000.parquet.tmp", False, False),
    ],
)
def test_which_files_are_a_tables(name, is_ours, is_data):
    assert (FileName.parse(name) is not None, is_data_file(name)) == (is_ours, is_data)


@pytest.mark.parametrize("table", ["", "fox"])
def test_a_folder_that_is_set_aside_leads_back_to_its_tables(table):
    aside = table_folder("games/hunt", table, set_aside="0123456789abcdef")
    assert aside.startswith("games/hunt@0123456789abcdef")
    assert own_folder(aside) == table_folder("games/hunt", table)
