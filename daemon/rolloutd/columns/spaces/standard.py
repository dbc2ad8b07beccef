from rolloutd.columns.spaces import check, describe, kind_of, rebuild  # TRANSITIONAL

__all__ = ["check", "describe", "kind_of", "rebuild"]
