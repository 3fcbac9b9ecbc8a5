"""The keys of a batch, by what each has a value for: a token, a sequence, the whole batch, or an image or sound.

`padwise dry-run` copies this file beside its recorder, so it imports nothing and runs on Python 3.9.
"""

IGNORE_INDEX = -100  # the label that the loss leaves out

# For each token, beside `input_ids`.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
TOKEN_LAYOUT = ("attention_mask", "position_ids", "seq_idx")
TOKEN_LABELS = ("labels", "shift_labels")
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 1 where a token is trained
TOKEN_TARGETS = (*TOKEN_LABELS, *LOSS_MASKS)
# These are not applied, since tools disagree on whether 1 means trained, and on whether the mask is shifted.
OTHER_MASKS = (
    *("action_mask", "answer_mask", "assistant_mask", "assistant_tokens_mask", "completion_masks", "label_mask"),
    *("labels_mask", "loss_masks", "loss_scale", "loss_weight", "loss_weights", "prompt_mask", "response_mask"),
    *("target_mask", "train_mask"),
)
TOKEN_NOTES = ("special_tokens_mask", "offset_mapping")  # from the tokenizer, and for no model
PER_TOKEN = ("input_ids", *TOKEN_TYPES, *TOKEN_LAYOUT, *TOKEN_TARGETS)  # those that a model or its loss reads

# For each token of an encoder-decoder's answer, as its `labels` are.
DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")

# For each sequence.
ANSWER_SPAN = ("start_positions", "end_positions")
SEQUENCE_TARGETS = ("label", *ANSWER_SPAN)
SEQUENCE_LENGTHS = ("seq_lengths", "length")

# For the whole batch.
BATCH_LAYOUT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
LOSS_OPTIONS = ("num_items_in_batch", "logits_to_keep")
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # its newer name in transformers, and its older ones

# For each image or sound.
IMAGE_FEATURES = ("pixel_values", "pixel_values_images", "image_patches")
SOUND_FEATURES = ("input_features", "input_values")
MEDIA_FEATURES = (*IMAGE_FEATURES, "pixel_values_videos", *SOUND_FEATURES)
MEDIA_SHAPES = ("image_grid_thw", "video_grid_thw", "image_sizes", "target_sizes", "batch_num_images")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio")  # before a processor has read them

# What only a loss or a data set reads.
NOT_FOR_THE_MODEL = (*TOKEN_TARGETS, *SEQUENCE_TARGETS, *LOSS_OPTIONS, *SEQUENCE_LENGTHS, *TOKEN_NOTES)
# The arrays that a check of a batch keeps as they are, beside those that it interprets.
OTHER_ARRAYS = (*TOKEN_TYPES, *DECODER_INPUTS, *ANSWER_SPAN, *MEDIA_SHAPES)
# What a collator must see, in order to read or to refuse it, even if the model's `forward` does not name it.
FOR_COLLATOR = (*TOKEN_LAYOUT, *TOKEN_TARGETS, *OTHER_MASKS, *MEDIA_COLUMNS, "seq_lengths", "special_tokens_mask")
# The arrays of an example that `Collator` reads, or may safely leave out.
KNOWN_TO_COLLATOR = {*PER_TOKEN, *OTHER_MASKS, *TOKEN_NOTES, *SEQUENCE_LENGTHS, "label"} - {"shift_labels"}


def filler_of(key: str) -> int:
    """Return what stands at a pad, in any array for each token but `input_ids`."""
    return IGNORE_INDEX if key in TOKEN_LABELS else 0
