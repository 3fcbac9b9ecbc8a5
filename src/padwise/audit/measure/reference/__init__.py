"""What a right sequence is for one model, and where a given one differs from that."""
