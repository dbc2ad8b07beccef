"""Datasets in the formats that trainers read. Each format has a `to_` file, with one `write(job, target)`."""
