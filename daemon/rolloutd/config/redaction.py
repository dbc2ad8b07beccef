from rolloutd.redaction import looks_secret as looks_secret  # TRANSITIONAL: the whole file
