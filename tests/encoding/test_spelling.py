import pytest
from hub_models import GPT2, MISTRAL, SMOL, reference

from padwise.encoding.spelling import token_bytes


@pytest.mark.parametrize("name", [GPT2, SMOL, MISTRAL])
def test_the_tokens_bytes_add_up_to_the_text(name, model_named):
    tokenizer, text = reference(model_named(name)), "Ünï  𓀀 ሰላም\xad\n\tend"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(token_bytes(tokenizer.backend_tokenizer, each) for each in ids).lstrip() == text.encode()
