"""The rule on a GGUF file's token types."""

import re
from collections.abc import Iterator

from padwise.audit.edits import Retype, safe
from padwise.audit.finding import Location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.checkpoint.chat.matching import MARKER_SHAPE
from padwise.checkpoint.gguf.file import CONTROL, NORMAL, TYPES, USER_DEFINED
from padwise.wording import listed


@rule("gguf-token-type", Stage.FILES, "error")
def gguf_token_type(subject: Subject) -> Iterator[Problem]:
    """In a GGUF file, a template marker or a role's token is typed as normal text.

    llama.cpp finds only control and user-defined tokens in a prompt, so the model gets pieces of text in this one's
    place. `fix` makes it a control token; or user-defined, which stays visible in the output, if it is one of a pair of
    tags such as `<think>` and `</think>`.
    """
    checkpoint = subject.checkpoint
    if (gguf := checkpoint.gguf) is None:
        return
    roles, ids = set(checkpoint.role_texts.values()), gguf.ids
    written = MARKER_SHAPE.findall(checkpoint.template.text if checkpoint.template else "")
    texts = {*roles, *written, *(marker.token for marker in subject.spec.markers)}
    mistyped = sorted((text for text in texts if text in ids and gguf.types[ids[text]] == NORMAL), key=ids.__getitem__)

    def right_type(text: str) -> int:
        tag = re.fullmatch(r"</?(\w+)>", text)
        return USER_DEFINED if tag and text not in roles and {f"<{tag[1]}>", f"</{tag[1]}>"} <= ids.keys() else CONTROL

    if mistyped:
        yield Problem(
            f"The type of {listed(f'{text} ({ids[text]})' for text in mistyped)} is normal text. "
            "llama.cpp splits such a token in a prompt, and prints it in a reply.",
            "Type it as a control token.",
            [Location(gguf.path.name, TYPES)],
            fixes=[safe(*(Retype(ids[text], right_type(text)) for text in mistyped))],
        )
