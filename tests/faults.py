"""Faults to plant in a healthy model's folder, and near misses, for each rule on its files."""

import json

import torch
from safetensors.torch import save_file
from tiny import BOS, CHATML, END, EOS, PAD, edit, edit_tokenizer
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

TOOL_TEMPLATE = CHATML.replace(
    "<|im_end|>", "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}<s>{% else %}<|im_end|>{% endif %}"
)
TURN, THINK = "{{ m.content }}<|im_end|>", ["<think>", "</think>"]
REASONS = CHATML.replace(TURN, "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}" + TURN)


def keys(file):
    return lambda **changes: lambda folder: edit(folder / file, **changes)


config, generation, tokenizer_config, token_map = map(
    keys, ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
)


def template(text):
    return tokenizer_config(chat_template=text)


def generation_block(reply):
    return template(
        CHATML.replace(TURN, "{% if m.role == 'assistant' %}" + reply + "{% else %}" + TURN + "{% endif %}")
    )


def calls(call, template_text=CHATML):
    loop = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return template(template_text.replace(TURN, TURN.replace("}}", "}}" + loop)))


def json_call(arguments="{{ c.function.arguments | tojson }}", closing="}"):
    return '{"name": "{{ c.function.name }}", "arguments": ' + arguments + closing


def content(expression):
    return template(CHATML.replace("{{ m.content }}", expression))


def write(file, content):
    return lambda folder: (folder / file).write_bytes(content)


def remove(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


def pipeline(change):
    return lambda folder: edit_tokenizer(folder, change)


def step(name, value):
    return pipeline(lambda tokenizer: setattr(tokenizer, name, value))


def adds_bos(token_id=BOS):
    return step("post_processor", processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", token_id)]))


def end_marker(**flags):
    return pipeline(lambda tokenizer: tokenizer.add_special_tokens([AddedToken("<|im_end|>", special=True, **flags)]))


def weights(end_row=None, cut=0):
    def plant(folder):
        table = torch.randn(320, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
        table[END] = table[END] if end_row is None else end_row(table)
        save_file({"model.embed_tokens.weight": table}, path := folder / "model.safetensors")
        path.write_bytes(path.read_bytes()[: -cut or None])

    return plant


def letters_only(unk):
    def change(folder):
        document = json.loads((folder / "tokenizer.json").read_text("utf-8"))
        edit(folder / "tokenizer.json", pre_tokenizer=None, model=document["model"] | {"unk_token": unk})

    return change


def pooled(mode, **text_settings):
    """The files that sentence-transformers saves."""

    def plant(folder):
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds.items())
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir(exist_ok=True)
        edit(folder / "1_Pooling/config.json", word_embedding_dimension=32, pooling_mode=mode)
        edit(folder / "sentence_bert_config.json", **text_settings)

    return plant


OWN_ENDING = (
    pipeline(lambda tokenizer: tokenizer.add_special_tokens(["<|done|>"])),
    template(CHATML.replace("im_end", "done")),
    generation(eos_token_id=[EOS, END + 1]),
)
APPENDS_EOS = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
AS_GPT2 = tokenizer_config(tokenizer_class="GPT2Tokenizer", unk_token="<pad>")
OWN_TOKENIZER = tokenizer_config(auto_map={"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]})
OWN_MODEL = config(model_type="own", auto_map={"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"})
IDLE_MASK = (
    pipeline(lambda tokenizer: tokenizer.add_special_tokens(["<mask>"])),
    tokenizer_config(mask_token="<mask>"),
    config(vocab_size=END + 1),
)
ZEPHYR = CHATML.replace("<|im_start|>{{ m.role }}", "<|{{ m.role }}|>").replace(
    "<|im_start|>assistant", "<|assistant|>"
)
POINTER = b"version https://git-lfs.github.com/spec/v1"
INSTRUCTION = "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '</s>' }}"
TURNS = CHATML.partition("{% if add")[0]
EACH_ARGUMENT = "{% for key, value in c.function.arguments.items() %}PAIR{{ ', ' if not loop.last }}{% endfor %}"
NO_STOP = generation(eos_token_id=EOS)

# A rule's cases: the severity that it must give, or None, and what to do to a healthy model.
CASES = {
    "unreadable-file": [
        ("error", write("config.json", b'{"a": 1,}')),
        ("error", write("generation_config.json", b"[]")),
        ("error", write("tokenizer_config.json", b"\xef\xbb\xbf{}")),
        ("error", write("tokenizer.json", b'{"model": 3}')),
        ("error", write("tokenizer.model", b"cut short")),
        ("error", write("tokenizer.model", POINTER), remove("tokenizer.json")),
        ("error", write("model.safetensors", POINTER)),
        ("error", write("pytorch_model.bin", POINTER)),
        ("note", write("tokenizer.model", POINTER)),
        ("note", weights(), write("pytorch_model.bin", POINTER), write("consolidated.safetensors", POINTER)),
        ("error", write("chat_template.jinja", b"\xff\xfe")),
        ("error", config(hidden_size="wide")),
        ("error", tokenizer_config(added_tokens_decoder=[1])),
        ("error", weights(cut=10)),
        (None, weights(), write("notes.json", b"{broken")),
        (None, remove("tokenizer.json"), tokenizer_config(tokenizer_class="PreTrainedTokenizer")),
    ],
    "incomplete-check": [
        ("error", OWN_TOKENIZER),
        ("error", OWN_TOKENIZER, remove("tokenizer.json"), write("words.dat", b"a 0")),
        ("error", remove("config.json"), lambda folder: (folder / "checkpoint-5").mkdir()),
        (None, lambda folder: (folder / "checkpoint-5").mkdir()),
        (None, config(auto_map={"AutoModel": "modeling_own.OwnModel"})),
    ],
    "missing-vocabulary": [
        ("error", remove("tokenizer.json")),
        ("error", remove("tokenizer.json"), OWN_TOKENIZER),
        ("error", remove("tokenizer.json"), tokenizer_config(tokenizer_class="PreTrainedTokenizer")),
        ("error", remove("tokenizer.json"), AS_GPT2, write("label_vocab.json", b'{"a": 0}')),
        (None, remove("tokenizer.json"), OWN_TOKENIZER, write("words.dat", b"a 0")),
        (None, remove("tokenizer.json"), tokenizer_config(tokenizer_class="ByT5Tokenizer")),
    ],
    "token-not-in-vocabulary": [
        ("error", tokenizer_config(pad_token="<padd>")),
        (
            None,
            tokenizer_config(pad_token="<new>", added_tokens_decoder={"305": {"content": "<new>", "special": True}}),
        ),
    ],
    "id-out-of-range": [
        ("error", config(pad_token_id=-1)),
        ("error", config(eos_token_id="</s>")),
        ("error", config(pad_token_id=[PAD])),
        ("error", generation(eos_token_id=[END, 320])),
        ("error", config(text_config={"bos_token_id": 999})),
        ("error", config(vocab_size=END)),
        ("error", *IDLE_MASK, config(architectures=["LlamaForMaskedLM"])),
        ("warning", *IDLE_MASK),
        (None, OWN_MODEL, config(vocab_size=END), weights()),
        (None, config(vocab_size=END + 1, pad_token_id=None)),
        (None, config(vocab_size=305, image_token_index=305), pipeline(lambda t: t.add_special_tokens(["<image>"]))),
    ],
    "ids-disagree": [
        ("warning", config(pad_token_id=EOS)),
        ("warning", generation(pad_token_id=EOS)),
        ("warning", config(eos_token_id=65)),
        ("error", config(pad_token_id=EOS, architectures=["LlamaForSequenceClassification"])),
        ("error", config(pad_token_id=1, model_type="roberta", architectures=["RobertaModel"])),
        (None, config(pad_token_id=None, eos_token_id=END)),
        (None, tokenizer_config(bos_token=None)),
    ],
    "stale-token-map": [
        ("warning", token_map(eos_token={"content": "<|im_end|>"})),
        (None, token_map(eos_token={"content": "</s>"}, mask_token="<pad>")),
    ],
    "missing-pad": [("warning", tokenizer_config(pad_token=None)), (None, config(pad_token_id=None))],
    "pad-is-eos": [("note", tokenizer_config(pad_token="</s>")), (None, tokenizer_config(unk_token="<pad>"))],
    "turn-end-not-stop": [
        ("error", NO_STOP),
        ("error", NO_STOP, weights()),
        ("error", template(TOOL_TEMPLATE)),
        ("error", NO_STOP, template(CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"))),
        ("error", template("{% for m in messages %}{{ m.content }}\n{% endfor %}")),
        ("warning", remove("config.json", "generation_config.json")),
        ("warning", NO_STOP, OWN_MODEL),
        ("warning", NO_STOP, weights(lambda table: 0)),
        ("warning", NO_STOP, weights(lambda table: table[7] * 1.5)),
        (None, generation(eos_token_id=END)),
        (None, template(TOOL_TEMPLATE), generation(eos_token_id=[END, BOS])),
        (None, NO_STOP, template(CHATML.replace("<|im_end|>", "{{ '</s>' if loop.last else '<|im_end|>' }}"))),
    ],
    "stops-in-one-runtime": [
        ("warning", *OWN_ENDING),
        (None, *OWN_ENDING, tokenizer_config(eos_token="<|done|>")),
        (None, generation(eos_token_id=END)),
    ],
    "stop-suppressed": [
        ("error", generation(suppress_tokens=[5, END])),
        ("error", template(...), generation(eos_token_id=EOS, suppress_tokens=[EOS])),
        (None, generation(suppress_tokens=[5, EOS])),
        (None, generation(begin_suppress_tokens=[END])),
    ],
    "eos-not-stop": [
        ("warning", template(...), generation(eos_token_id=END)),
        ("warning", template(...), generation(eos_token_id=...)),
        (None, template(...)),
        (None, generation(eos_token_id=END)),
    ],
    "template-adds-bos": [
        ("note", adds_bos(), template("{{ bos_token }}" + CHATML)),
        (None, adds_bos()),
        (None, template("{{ bos_token }}" + CHATML)),
    ],
    "flag-ignored": [
        ("warning", tokenizer_config(add_eos_token=True)),
        ("warning", adds_bos(), tokenizer_config(add_bos_token=False)),
        (None, adds_bos(), tokenizer_config(add_bos_token=True, add_eos_token=False)),
    ],
    "stale-post-processor": [("error", adds_bos(1)), (None, adds_bos())],
    "marker-splits": [
        ("error", end_marker(normalized=True), step("normalizer", normalizers.Prepend("_"))),
        ("error", end_marker(single_word=True)),
        ("warning", template(CHATML.replace("<|im_start|>", "<|turn|>"))),
        (None, end_marker(normalized=True, rstrip=True), step("normalizer", normalizers.NFC())),
        (None, template(CHATML.replace("<|im_start|>", "[INST]<think>"))),
        (None, template(ZEPHYR.replace("<|im_end|>", "</s>"))),
        ("warning", template(ZEPHYR.replace("<|im_end|>", "<|end|>"))),
    ],
    "template-fails": [
        ("error", template("{% for m in messages %}")),
        ("error", template("{{ raise_exception('no') }}")),
        ("error", template("the same for every chat")),
        (None, template("{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML)),
    ],
    "template-garbles-text": [
        ("error", content("{{ m.content | e }}")),
        ("error", content("{{ m.content | tojson }}")),
        ("warning", template("{{ messages[0].content if messages[0].role == 'system' }}" + CHATML)),
        ("warning", template(CHATML.replace("in messages", "in messages[-2:]"))),
        ("warning", template(CHATML.replace("\n", "\\n"))),
        ("warning", content("{{ m.content }}{{ m.get('name') }}")),
        ("warning", template("{{ bos_token }}<s>" + CHATML)),
        ("warning", template(CHATML.replace("|>\n", "|>\n{{ '<|im_start|>assistant\n' if m.role == 'user' }}"))),
        (None, content("{{ m.content | trim }}")),
        (None, template("Write None or \\n.\n" + CHATML.replace("in messages", "in messages if m.role != 'system'"))),
    ],
    "template-garbles-call": [
        ("error", calls("""{{ '{"' + c.function.name + '": ' + c.function.arguments | tojson | safe + '}' }}""")),
        ("error", calls(json_call(closing=""))),
        ("error", calls(json_call(closing="}}"))),
        ("error", calls(json_call("{{ c.function.arguments | tojson | tojson }}"))),
        ("warning", calls(json_call("{ " + EACH_ARGUMENT.replace("PAIR", '"{{ key }}": "{{ value }}"') + " }"))),
        ("warning", calls("{{ c.function.name }}()")),
        ("warning", calls(json_call(), CHATML.replace("in messages", "in messages if m.role != 'tool'"))),
        ("warning", calls(json_call(), "{{ tools | tojson | e if tools }}" + CHATML)),
        (None, calls(json_call())),
        (None, calls(json_call("{{ c.function.arguments }}"))),
        (None, calls("{{ c.function.name }}" + EACH_ARGUMENT.replace("PAIR", "<{{ key }}>{{ value }}</{{ key }}>"))),
    ],
    "template-ends-wrongly": [
        ("warning", template(TURNS + "<|im_start|>assistant\n")),
        ("warning", template(CHATML.replace("if add", "if not add"))),
        ("warning", template(CHATML.replace("<|im_end|>", "{{ '<|im_end|>' if m.role == 'user' or not loop.last }}"))),
        (None, template(CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"))),
        ("note", template(TURNS + "{% if messages[-1].role == 'user' %}<|im_start|>assistant\n{% endif %}")),
        (None, template("{% for m in messages %}" + INSTRUCTION + "{% endfor %}")),
        (None, template(ZEPHYR.replace("<|im_end|>", ""))),
    ],
    "generation-prompt-differs": [
        ("warning", template(CHATML.replace("assistant\n", "assistant\n<think>\n"))),
        ("warning", template(CHATML.replace("assistant\n", "user\n"))),
        ("warning", template(CHATML.partition("{% if add")[0])),
        ("note", template(REASONS.replace("assistant\n", "assistant\n<think>"))),
        (None, template(REASONS)),
        ("warning", template(CHATML.replace("{% endfor %}", "") + "{% endfor %}")),
    ],
    "generation-block-wrong": [
        ("warning", generation_block("{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>")),
        ("warning", generation_block("{{ m.content }}{% generation %}<|im_end|>{% endgeneration %}")),
        ("warning", template(CHATML.replace(TURN, "{% generation %}" + TURN + "{% endgeneration %}"))),
        (None, generation_block("{% generation %}" + TURN + "{% endgeneration %}")),
    ],
    "decoding-hides-marker": [
        ("warning", template(REASONS), pipeline(lambda tokenizer: tokenizer.add_special_tokens(THINK))),
        (None, template(REASONS), pipeline(lambda tokenizer: tokenizer.add_tokens(THINK))),
        (None, pipeline(lambda tokenizer: tokenizer.add_special_tokens(THINK))),
    ],
    "loaders-disagree": [
        ("warning", step("pre_tokenizer", DIGITS), AS_GPT2),
        ("warning", pipeline(lambda tokenizer: setattr(tokenizer.model, "dropout", 0.1))),
        (None, step("pre_tokenizer", DIGITS)),
        (None, AS_GPT2),
    ],
    "module-missing": [
        ("error", pooled("mean"), remove("1_Pooling/config.json")),
        ("error", write("modules.json", b"[{")),
        ("error", pooled(3)),
        ("error", pooled("mean"), write("config_sentence_transformers.json", b'{"prompts": ["Q: "]}')),
        (None, pooled("mean")),
    ],
    "pooling-lacks-token": [
        ("warning", pooled("lasttoken")),
        ("warning", pooled("cls")),
        (None, pooled("lasttoken"), step("post_processor", APPENDS_EOS)),
        (None, pooled("cls"), adds_bos()),
        (None, pooled("mean")),
    ],
    "saved-padding": [
        ("warning", pipeline(lambda tokenizer: tokenizer.enable_truncation(8))),
        ("warning", pipeline(lambda tokenizer: tokenizer.enable_padding(pad_id=PAD, pad_token="<pad>"))),
        (None, tokenizer_config(model_max_length=1e30, padding_side="left")),
    ],
    "text-can-vanish": [("warning", letters_only(None)), (None, letters_only("?"))],
}
