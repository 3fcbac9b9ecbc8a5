"""Rules on how an embedding model pools its tokens."""

from collections.abc import Iterator

from gguf import Keys

from padwise.audit.finding import Location
from padwise.audit.fixes import SetKey, unsafe
from padwise.audit.rules.model.post_processor import framing_with
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import TOKENIZER_JSON
from padwise.checkpoint.pooling import pooling_steps
from padwise.checkpoint.sentence_modules import MODULES, SentenceModules
from padwise.errors import ModelError
from padwise.wording import listed


def modules_of(checkpoint: Checkpoint) -> SentenceModules:
    try:
        return checkpoint.sentence_modules
    except ModelError:
        raise Skip(f"{MODULES} or a module's config cannot be read") from None


@rule("module-missing", Stage.FILES, "error")
def module_missing(subject: Subject) -> Iterator[Problem]:
    """`modules.json` names a sentence-transformers module whose config is missing or broken.

    The model then fails to load, or a server pools by its own default. A copy that leaves out subfolders causes this.
    """
    try:
        missing = [module.config_file for module in subject.checkpoint.sentence_modules.without_config]
    except ModelError as error:
        cause = str(error).partition(": its ")[2].partition(". Repair")[0]
        yield Problem(f"The {cause}.", "Repair them, or download them again.", [Location(MODULES)])
        return
    if missing:
        yield Problem(
            f"{MODULES} needs {listed(missing)}, which is missing. The model will not load, or will pool otherwise.",
            "Copy the modules' folders from the original, or have `padwise fix --against ORIGINAL` do so.",
            [Location(MODULES)],
        )


@rule("pooling-lacks-token", Stage.FILES, "warning")
def pooling_lacks_token(subject: Subject) -> Iterator[Problem]:
    """The model pools its last or its first token, and the tokenizer puts no special token there.

    The vector then comes from whatever word is there, though training pooled EOS or [CLS]. A tokenizer that was saved
    without its post-processor is the usual cause. `fix --unsafe` makes the tokenizer append EOS.
    """
    checkpoint, eos = subject.checkpoint, subject.spec.eos
    steps = pooling_steps(checkpoint)
    if "lasttoken pooling" in steps and not subject.frame.suffix:
        if gguf := checkpoint.gguf:
            edit = SetKey(gguf.path.name, Keys.Tokenizer.ADD_EOS, True)
        else:
            framing = eos and framing_with(subject.backend, subject.frame.prefix, [eos.id])
            edit = SetKey(TOKENIZER_JSON, "post_processor", framing)
        yield Problem(
            "The model pools its last token, and nothing appends EOS. Each vector is that of the text's last word.",
            "If it was trained with EOS there, have the tokenizer append it: `padwise fix MODEL --unsafe -o DIR`.",
            [Location(edit.file, edit.key)],
            fixes=[unsafe(edit)] if eos else [],
        )
    if "cls pooling" in steps and not subject.frame.prefix:
        yield Problem(
            "The model pools its first token, and nothing puts [CLS] there. Each vector is that of the first word.",
            "Use the tokenizer that it was trained with.",
            [Location(TOKENIZER_JSON, "post_processor")],
        )
