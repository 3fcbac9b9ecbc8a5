import pytest
from tiny import chat

from padwise import TemplateError
from padwise.checkpoint.chat.template import ChatTemplate

LOOP = "{% for a in range(99999) %}"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% if %}", "syntax error on line 1"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages[0].content + 1 }}", "raised"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        (LOOP * 3 + "{% endfor %}" * 3, "never ends"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "never ends"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "never ends"),
        ("{{ 'a' * 10**12 }}", "limit"),
        ("{{ 9 ** (9 ** 9) }}", "limit"),
        ("{% set n = namespace(s='a') %}" + LOOP + "{% set n.s = n.s ~ n.s %}{% endfor %}", "limit"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}", "limit"),
        ("{% set s = 'a' * 10**7 %}" + LOOP + "{{ s }}{% endfor %}", "limit"),
    ],
)
def test_a_bad_template_gets_one_clear_error(text, cause, monkeypatch):
    monkeypatch.setattr("padwise.checkpoint.chat.template.MAX_SECONDS", 0.3 if cause == "never ends" else 60)
    with pytest.raises(TemplateError, match=cause):
        ChatTemplate(text, None, {}, "test").render(chat("hi"))


def test_tools_choose_the_template_named_for_them():
    template = ChatTemplate("plain", "{{ tools | tojson }}", {}, "test")
    assert (template.render(chat("hi")), template.render(chat("hi"), [{"é": "<"}])) == ("plain", '[{"é": "<"}]')
