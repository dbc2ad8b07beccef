from rolloutd.units import RuleError as RuleError  # TRANSITIONAL: the whole file
