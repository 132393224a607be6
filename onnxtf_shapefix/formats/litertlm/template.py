"""Translate a chat template from Jinja2 to the dialect of LiteRT-LM's engine, minijinja.

minijinja has none of Python's methods. The engine makes up for some by regular expressions, which also edit literal
text and lose arguments. So the template is parsed, and printed again with filters alone:

    before   {{ message.content.lstrip('\\n') }} Hi.
    after    {{ ((message["content"] ~ "\\ufdd0")|trim("\\n")|replace("\\ufdd0", "")) }}{{ " Hi\\u002e" }}

What has no translation raises an error where the template reaches it, since much of a template serves only tools.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from functools import singledispatch

from jinja2 import nodes

from ...generation.settings import TextSettings
from ...generation.text import parse_chat_template, render_chat

_SENTINEL = '"\\ufdd0"'  # a noncharacter, which no text holds
_PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in"}
# The engine gives a message's content as a list of parts, and templates expect text.
_JOIN_PARTS = (
    "{% set chat_ = namespace(messages=[]) %}{% for message in messages %}{% set parts = message['content'] %}"
    "{% if parts is sequence and parts is not string %}"
    "{% set message = dict(message, content=parts|map(attribute='text', default='')|join) %}{% endif %}"
    "{% set chat_.messages = chat_.messages + [message] %}{% endfor %}{% set messages = chat_.messages %}"
    "{% set tools = tools or none %}{% set documents = documents or none %}"
)
# Before a later turn, the engine reads what this text has gained since the model's last answer. That answer ended with
# the stop token, so the white space that follows it must count as gained.
_END_AT_STOP_TOKEN = (
    "{% if not add_generation_prompt and messages and (messages|last)['role'] == 'assistant' %}"
    f"{{% set text_ = ({_SENTINEL} ~ text_)|trim|replace({_SENTINEL}, '') %}}{{% endif %}}"
)


class _UnsupportedError(Exception):
    """Names a construct that minijinja lacks."""


def translate(settings: TextSettings, start_token: str | None) -> tuple[str, bool]:
    """The template for the engine, and whether it leaves the tokenizer's start token for the engine to add.

    A model without a template gets one that joins the messages. Raises if a plain question cannot be rendered.
    """
    source = settings.chat_template or _PLAIN
    takes_start = bool(start_token)
    if settings.chat_template:
        first_turn = render_chat(settings, [{"role": "user", "content": "Hello"}])
        takes_start = bool(start_token and first_turn.startswith(start_token))
    body = _statements(parse_chat_template(source).body)
    variables = "".join(f"{{% set {name} = {_literal(text)} %}}" for name, text in settings.special_tokens.items())
    text = "text_"
    if takes_start and settings.chat_template:
        text = f"({_SENTINEL} ~ text_)|replace({_SENTINEL} ~ {_literal(start_token)}, '')|replace({_SENTINEL}, '')"
    ending = _END_AT_STOP_TOKEN if settings.chat_template else ""
    return f"{_JOIN_PARTS}{variables}{{% set text_ %}}{body}{{% endset %}}{ending}{{{{ {text} }}}}", takes_start


def _literal(value: object) -> str:
    """Dots and braces are escaped, so that none of the engine's regular expressions matches in a string."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False).replace(".", "\\u002e").replace("{", "\\u007b")
    return "none" if value is None else json.dumps(value)


def _statements(body: Iterable[nodes.Node]) -> str:
    return "".join(map(_statement_or_error, body))


def _statement_or_error(node: nodes.Node) -> str:
    try:
        return _statement(node)
    except _UnsupportedError as error:
        return f"{{{{ {_raising(error)} }}}}"


def _raising(error: _UnsupportedError) -> str:
    return f"raise_exception({_literal(f'the chat template uses {error}, which LiteRT-LM lacks')})"


@singledispatch
def _statement(node: nodes.Node) -> str:
    raise _UnsupportedError(f"the statement {type(node).__name__.lower()}")


@_statement.register
def _output(node: nodes.Output) -> str:
    return "".join(f"{{{{ {_value(part)} }}}}" for part in node.nodes)


@_statement.register
def _if(node: nodes.If) -> str:
    return _branches(node, _statements)


def _branches(node: nodes.If, translated: Callable[[list[nodes.Node]], str]) -> str:
    others = "".join(f"{{% elif {_value(branch.test)} %}}{translated(branch.body)}" for branch in node.elif_)
    otherwise = f"{{% else %}}{translated(node.else_)}" if node.else_ else ""
    return f"{{% if {_value(node.test)} %}}{translated(node.body)}{others}{otherwise}{{% endif %}}"


@_statement.register
def _for(node: nodes.For) -> str:
    condition = f" if {_value(node.test)}" if node.test else ""
    head = f"{_value(node.target)} in {_value(node.iter)}{condition}{' recursive' if node.recursive else ''}"
    otherwise = f"{{% else %}}{_statements(node.else_)}" if node.else_ else ""
    if not _has_jump(node.body):
        return f"{{% for {head} %}}{_statements(node.body)}{otherwise}{{% endfor %}}"
    # The engine has no break or continue, so flags skip what follows them.
    flags = "{% with jump_ = namespace(skip=false, stop=false) %}"
    body = f"{{% set jump_.skip = jump_.stop %}}{_unless_jumped(node.body)}"
    return f"{flags}{{% for {head} %}}{body}{otherwise}{{% endfor %}}{{% endwith %}}"


def _has_jump(body: Iterable[nodes.Node]) -> bool:
    branches = (branch for node in body if isinstance(node, nodes.If) for branch in (node, *node.elif_))
    is_direct = any(isinstance(node, nodes.Break | nodes.Continue) for node in body)
    return is_direct or any(_has_jump([*branch.body, *branch.else_]) for branch in branches)


def _unless_jumped(body: Iterable[nodes.Node]) -> str:
    """Guard each statement of a loop's body, and those of its branches."""
    guarded = []
    for node in body:
        if isinstance(node, nodes.If):
            text = _branches(node, _unless_jumped)
        elif isinstance(node, nodes.Break | nodes.Continue):
            text = f"{{% set jump_.skip = true %}}{{% set jump_.stop = {_literal(isinstance(node, nodes.Break))} %}}"
        else:
            text = _statement_or_error(node)
        guarded.append(f"{{% if not jump_.skip %}}{text}{{% endif %}}")
    return "".join(guarded)


@_statement.register
def _assign(node: nodes.Assign) -> str:
    return f"{{% set {_value(node.target)} = {_value(node.node)} %}}"


@_statement.register
def _assign_block(node: nodes.AssignBlock) -> str:
    filters = _expression(node.filter).removeprefix("(").removesuffix(")") if node.filter else ""
    return f"{{% set {_value(node.target)}{filters} %}}{_statements(node.body)}{{% endset %}}"


@_statement.register
def _macro(node: nodes.Macro) -> str:
    names, required = [argument.name for argument in node.args], len(node.args) - len(node.defaults)
    optional = [f"{name}={_value(value)}" for name, value in zip(names[required:], node.defaults, strict=True)]
    parameters = ", ".join([*names[:required], *optional])
    return f"{{% macro {node.name}({parameters}) %}}{_statements(node.body)}{{% endmacro %}}"


def _value(node: nodes.Node) -> str:
    try:
        return _expression(node)
    except _UnsupportedError as error:
        return _raising(error)


def _values(items: Iterable[nodes.Node]) -> str:
    return ", ".join(map(_value, items))


def _expression(node: nodes.Node) -> str:
    match node:
        case nodes.Const():
            return _literal(node.value)
        case nodes.TemplateData():
            return _literal(node.data)
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Tuple() if node.ctx == "store":
            return f"({_values(node.items)})"
        case nodes.Tuple() | nodes.List():
            return f"[{_values(node.items)}]"
        case nodes.Dict():
            return "{ " + ", ".join(f"{_value(pair.key)}: {_value(pair.value)}" for pair in node.items) + " }"
        case nodes.BinExpr():
            return f"({_value(node.left)} {node.operator} {_value(node.right)})"
        case nodes.UnaryExpr():
            return f"({node.operator} {_value(node.node)})"
        case nodes.Concat():
            return f"({' ~ '.join(map(_value, node.nodes))})"
        case nodes.Compare():
            sides = [node.expr, *(operand.expr for operand in node.ops)]
            pairs = zip(sides, node.ops, strict=False)
            return f"({' and '.join(f'({_value(a)} {_COMPARISONS[b.op]} {_value(b.expr)})' for a, b in pairs)})"
        case nodes.CondExpr():
            otherwise = f" else {_value(node.expr2)}" if node.expr2 else ""
            return f"({_value(node.expr1)} if {_value(node.test)}{otherwise})"
        case nodes.Getattr():
            return f"{_value(node.node)}[{_literal(node.attr)}]"
        case nodes.Getitem():
            return f"{_value(node.node)}[{_value(node.arg)}]"
        case nodes.Slice():
            return ":".join(_value(part) if part else "" for part in (node.start, node.stop, node.step)).removesuffix(
                ":"
            )
        case nodes.Filter():
            return f"({_value(node.node) if node.node else ''}|{node.name}({_arguments(node)}))"
        case nodes.Test():
            return f"({_value(node.node)} is {node.name}({_arguments(node)}))"
        case nodes.Call(node=nodes.Getattr() as method):
            return _method(method, node)
        case nodes.Call():
            return f"{_value(node.node)}({_arguments(node)})"
    raise _UnsupportedError(f"the expression {type(node).__name__.lower()}")


def _arguments(node: nodes.Call | nodes.Filter | nodes.Test) -> str:
    if node.dyn_args or node.dyn_kwargs:
        raise _UnsupportedError("*args or **kwargs")
    named = [pair for pair in node.kwargs if pair.key != "ensure_ascii"]  # the engine's tojson escapes no letter
    return ", ".join([*map(_value, node.args), *(f"{pair.key}={_value(pair.value)}" for pair in named)])


def _method(method: nodes.Getattr, call: nodes.Call) -> str:
    form = _METHODS.get(method.attr)
    try:
        if form and not call.kwargs:
            return f"({form(_value(method.node), *map(_value, call.args))})"
    except (TypeError, ValueError):  # other arguments than the form takes
        pass
    raise _UnsupportedError(f"the method {method.attr}")


def _has_affix(test: str) -> Callable[[str, str], str]:
    """Python takes one affix, or a tuple of them."""
    return lambda text, affix: (
        " or ".join(f"({text} is {test}({affix}[{index}]))" for index in range(len(json.loads(affix))))
        if affix.startswith('["')
        else f"{text} is {test}({affix})"
    )


_METHODS: Mapping[str, Callable[..., str]] = {
    **{name: (lambda text, name=name: f"{text}|{name}") for name in ("upper", "lower", "title", "capitalize", "items")},
    "strip": lambda text, chars="": f"{text}|trim({chars})",
    "lstrip": lambda text, chars="": f'({text} ~ {_SENTINEL})|trim({chars})|replace({_SENTINEL}, "")',
    "rstrip": lambda text, chars="": f'({_SENTINEL} ~ {text})|trim({chars})|replace({_SENTINEL}, "")',
    "startswith": _has_affix("startingwith"),
    "endswith": _has_affix("endingwith"),
    "replace": lambda text, old, new: f"{text}|replace({old}, {new})",
    "split": lambda text, *arguments: f"{text}|split({', '.join(arguments)})|list",
    "splitlines": lambda text: f"{text}|lines",
    "count": lambda text, part: f"({text}|split({part})|list|length) - 1",
    "find": lambda text, part: f"({text}|split({part})|first|length) if {part} in {text} else -1",
    "join": lambda separator, items: f"{items}|join({separator})",
    "get": lambda mapping, key, default="none": f"{mapping}[{key}] if {key} in {mapping} else {default}",
    "keys": lambda mapping: f"{mapping}|list",
    "values": lambda mapping: f'{mapping}|items|map("last")|list',
}
