"""A prompt that ends within the assistant's last message, so that the model goes on with it."""

from dataclasses import dataclass

from padwise.encoding.annotated_text import SECRET, AnnotatedText
from padwise.errors import RecordError, TemplateError
from padwise.messages.message import text_of
from padwise.records.record import Chat

_CUT = f"{SECRET}4"


@dataclass(frozen=True)
class ContinuedChat(Chat):
    """Its text is what transformers gives with `continue_final_message`."""

    def marked(self) -> Chat:
        """Return the chat with a mark where the last text ends. A space after it shows whether the template trims."""
        *earlier, last = self.messages
        if last["role"] != "assistant" or "tool_calls" in last:
            raise RecordError("only an assistant's text can be continued, and the last message is none")
        messages = [*earlier, {**last, "content": f"{text_of(last)}{_CUT} "}]
        return Chat(messages, self.tools, self.variables, trained_from=len(messages))


def cut_at_mark(annotated: AnnotatedText) -> AnnotatedText:
    text, mark, rest = annotated.text.rpartition(_CUT)
    if not mark:
        raise TemplateError("the chat template leaves out the last message, so it cannot be continued")
    content = tuple(each.removesuffix(f"{_CUT} ") for each in annotated.content)
    return annotated._replace(text=text if rest.startswith(" ") else text.rstrip(), content=content, parts=())
