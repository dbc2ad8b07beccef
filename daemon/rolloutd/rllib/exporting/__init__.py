"""Exports in the formats that RLlib trains from. Each format has a `to_` file, with one `write(job, target)`."""
