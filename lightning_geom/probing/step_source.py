"""Reading a step's source for signs that it changes the batch before the model gets it.

Reading has no side effects, so a step is run only where there is a reason to.
"""

import ast
import inspect
import textwrap

from torch import nn

from lightning_geom.probing.names import has_weights


def _parse(model: nn.Module, method: str) -> ast.AST:
    function = getattr(type(model), method, None)
    if not inspect.isfunction(function) or function.__module__.startswith(
        ("lightning.", "pytorch_lightning.", "torch.")
    ):
        return ast.Pass()
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # Typed at a prompt.
        return ast.Pass()


def _is_untouched(value: ast.expr, tree: ast.AST, seen: tuple[str, ...] = ()) -> bool:
    """Whether `value` is an argument of the function, or the leading or a named part of one."""
    if isinstance(value, ast.Subscript):
        key = value.slice.value if isinstance(value.slice, ast.Constant) else None
        return (key == 0 or isinstance(key, str)) and _is_untouched(value.value, tree, seen)
    if isinstance(value, ast.Attribute | ast.Starred):
        return _is_untouched(value.value, tree, seen)
    if not isinstance(value, ast.Name) or value.id in (*seen, "self"):
        return False
    origins = []
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) == value.id:
            return False
        if isinstance(node, ast.Assign):
            names = [getattr(part, "id", None) for part in getattr(node.targets[0], "elts", node.targets)]
            if value.id in names[1:]:
                return False
            if value.id in names:
                origins.append((getattr(node.value, "elts", None) or [node.value])[0])
    return all(_is_untouched(origin, tree, (*seen, value.id)) for origin in origins)


def prepares_input(model: nn.Module, step: str) -> bool:
    """Whether `step`, or a method that it calls, runs the model, but never on the batch's input as it came."""
    methods, untouched = [step], []
    for method in methods:
        tree = _parse(model, method)
        for call in ast.walk(tree):
            if not isinstance(call, ast.Call):
                continue
            owner, _, name = ast.unparse(call.func).partition(".")
            child = model._modules.get(name)
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            if owner != "self":
                continue
            if name in ("", "forward") or (child is not None and has_weights(child)):
                untouched += [_is_untouched(argument, tree) for argument in arguments[:1]]
            elif name not in methods:
                methods.append(name)
    return bool(untouched) and not any(untouched)
