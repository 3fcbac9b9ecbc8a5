"""Turn text into ids, with control ids only where they were written."""
