from rolloutd.formats.registry import JSON, SUFFIXES, FileReader, open_reader  # TRANSITIONAL: the whole file

__all__ = ["JSON_SUFFIX", "SUFFIXES", "Reader", "open_reader"]
JSON_SUFFIX = JSON.suffix
Reader = FileReader
