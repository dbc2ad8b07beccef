"""Our Parquet files. They are written here, and all but their plain arrays are read by pyarrow."""

from rolloutd.formats.parquet.pages import check_size
from rolloutd.formats.parquet.reading import ParquetReader
from rolloutd.formats.parquet.round_trip import check_round_trip
from rolloutd.formats.parquet.writing import ParquetWriter

__all__ = ["SUFFIX", "ParquetReader", "ParquetWriter", "check_round_trip", "check_size"]

SUFFIX = ".parquet"
