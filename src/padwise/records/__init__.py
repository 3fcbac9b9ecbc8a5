"""Stream users' data files as typed records with row numbers, and write outputs safely."""
