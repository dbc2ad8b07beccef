from rolloutd.config.rules import output_path as output_path  # TRANSITIONAL: the whole file
