"""The model types that the sweeps may pass over, and those that padwise may refuse. Any other must work.

The lists hold for the transformers that the Makefile pins. A name stands for the causal language model of that type,
and with ":masked" for the masked one.
"""


def names(text):
    return frozenset(text.split())


# `zoo.tiny_model` cannot scale these down, or what it builds does not run on ids alone.
NO_TINY_MODEL = names("""
    bailing_hybrid blt cohere_compass_text dbrx deepseek_v2 dory dots1 dots3_note dots3_note_text esm:masked
    esmc:masked funnel:masked gemma3n gemma3n_text gemma4_assistant gemma4_unified_assistant hrm_text
    hunyuan_v1_dense hunyuan_v1_moe kolibri1_1 ministral mobilebert:masked musicgen musicgen_melody nemotron
    perceiver:masked qwen4_exp qwen4_exp_text recurrent_gemma reformer reformer:masked xlstm zamba zamba2
""")

# Their forward pass sees later tokens, so it is no reference for generating.
NOT_CAUSAL = names("""
    cpmant prophetnet xlm xlnet
""")

# transformers' own `generate` fails on these.
GENERATOR_REFUSES = names("""
    recurrent_gemma xlstm
""")

# These generate in padded batches, and not by continuous batching.
GENERATOR_PADS = names("""
    axk2 bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom deepseek_v32 deepseek_v4 doge git
    glm_moe_dsa gpt_neo gpt_neox_japanese hy_v4 inkling2_loop_text inkling2_text inkling_text llama4 llama4_text
    marian mbart megatron-bert minimax moss_transcribe_diarize mpt mvp openai-gpt pegasus plbart qwen4 qwen4_moe
    qwen4_moe_text qwen4_text rembert roformer rwkv trocr whisper xglm zaya
""")

# Pads on the left change their results.
COLLATOR_REFUSES_LEFT = names("""
    axk2 bart bart:masked bigbird_pegasus blenderbot blenderbot-small convbert:masked doge fnet:masked hy_v4 llama4
    llama4_text marian mbart mbart:masked moss_transcribe_diarize mvp mvp:masked nystromformer:masked pegasus plbart
    prophetnet qwen4_moe qwen4_moe_text roformer roformer:masked rwkv trocr whisper yoso:masked
""")

# Pads on the right change their results.
COLLATOR_REFUSES_RIGHT = names("""
    axk2 bart:masked convbert:masked cpmant doge fnet:masked hy_v4 mbart:masked mvp:masked nystromformer:masked
    prophetnet qwen4_moe qwen4_moe_text yoso:masked
""")

# These cannot keep the sequences of a flat row apart.
UNPAD_REFUSES = names("""
    bart big_bird big_bird:masked bigbird_pegasus blenderbot blenderbot-small bloom convbert:masked
    cpmant deberta-v2:masked deberta:masked flaubert:masked fnet:masked gpt_neo gpt_neox_japanese ibert:masked
    inkling2_loop_text inkling2_text longformer:masked luke:masked marian mbart megatron-bert
    megatron-bert:masked modernvbert:masked moss_transcribe_diarize mpnet:masked mpt mra:masked mvp mvp:masked
    nystromformer:masked openai-gpt pegasus plbart prophetnet rembert rembert:masked roformer roformer:masked rwkv
    squeezebert:masked tapas:masked trocr ultravbert:masked xglm xlm xlm:masked xlnet yoso:masked
""")

# transformers lists these among its sequence-to-sequence models, but they are decoders, or take no labels.
NO_TINY_ENCODER_DECODER = names("""
    audioflamingo3 fsmt glmasr granite_speech granite_speech_plus moss_transcribe_diarize musicflamingo nemo_speechlm
    omniasr qwen2_audio qwen3_asr vibevoice_asr voxtral voxtral_realtime
""")

UNPAD_REFUSES_ENCODER_DECODER = names("""
    bigbird_pegasus led mvp prophetnet
""")
