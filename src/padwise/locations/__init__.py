"""Find the files that DATA names: on disk, by URI or on the hub."""
