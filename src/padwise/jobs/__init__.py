"""Work on whole files, in shards."""
