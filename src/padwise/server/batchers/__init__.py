"""Put the inputs of many requests into one batch."""
