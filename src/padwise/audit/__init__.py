"""The rules, the data scan, the model probe and the report."""
