"""Hold what a batch trains against what the model sampled.

`matching` finds recorded samples in a sequence, by their ids or by their `letters`. `runs` does that for each batch of
a dry run, and `masks` takes the loss mask's word where no sample was seen. `prompts` hides the samples from the rules
that would judge them as text. `turns` compares what stands around the samples with the template, and `faults` names
what is trained otherwise than it was sampled.
"""
