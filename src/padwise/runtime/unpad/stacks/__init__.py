"""Encoder-decoders, whose encoder and decoder are each a stack of layers that runs without pads."""
