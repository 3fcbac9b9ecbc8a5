"""Make a model's attention keep the sequences of one row apart."""
