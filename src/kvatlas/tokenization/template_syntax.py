"""Reading from a chat template's syntax tree which form of messages the template expects."""

from jinja2 import nodes

_MESSAGE_NAMES = ("message", "msg", "m")


def loops_over_parts(tree: nodes.Template) -> bool:
    """Tell whether a loop runs over a message's content, directly or in a macro that is given it.

    vLLM passes content to such a template as a list of parts.
    """
    macros = list(tree.find_all(nodes.Macro))
    if any(_macro_loops_over_content(macro, tree) for macro in macros):
        return True
    in_macros = {id(loop) for macro in macros for loop in macro.find_all(nodes.For)}
    for loop in tree.find_all(nodes.For):
        if _content_owner(loop.iter) is not None:
            return True
        if id(loop) not in in_macros and _variable_name(loop.iter) == "content":
            return True
    return False


def loops_over_message_content(tree: nodes.Template) -> bool:
    """Tell whether a loop runs over the content of `message`, `msg` or `m`, as SGLang asks."""
    owners = (_content_owner(loop.iter) for loop in tree.find_all(nodes.For))
    return any(_variable_name(owner) in _MESSAGE_NAMES for owner in owners)


def reads_field(tree: nodes.Template, field: str) -> bool:
    """Tell whether the template takes this field from any object."""
    for node in tree.find_all((nodes.Getattr, nodes.Getitem, nodes.Call)):
        match node:
            case (
                nodes.Getattr(attr=name)
                | nodes.Getitem(arg=nodes.Const(value=name))
                | nodes.Call(node=nodes.Getattr(attr="get"), args=[nodes.Const(value=name), *_])
            ) if name == field:
                return True
    return False


def _macro_loops_over_content(macro: nodes.Macro, tree: nodes.Template) -> bool:
    looped = {_variable_name(loop.iter) for loop in macro.find_all(nodes.For)}
    parameters = [parameter.name for parameter in macro.args]
    for call in tree.find_all(nodes.Call):
        if _variable_name(call.node) != macro.name:
            continue
        arguments = dict(zip(parameters, call.args, strict=False))
        arguments.update((keyword.key, keyword.value) for keyword in call.kwargs)
        if any(_content_owner(arguments[name]) for name in arguments if name in looped):
            return True
    return False


def _content_owner(node: nodes.Node | None) -> nodes.Node | None:
    """Return the expression whose `content` this expression reads, filters or slices."""
    match node:
        case nodes.Filter(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _content_owner(inner)
        case nodes.Getattr(node=owner, attr="content"):
            return owner
        case nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return owner
    return None


def _variable_name(node: nodes.Node | None) -> str | None:
    return node.name if isinstance(node, nodes.Name) else None
