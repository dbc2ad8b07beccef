from rolloutd.output.stores.drivers import kind as kind  # TRANSITIONAL: the whole file
