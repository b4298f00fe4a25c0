"""Change how a function reaches a global or an attribute. This is the only module that swaps code.

Only a function's code changes, never its identity: from-imports, Dynamo's tables of known functions
and every `torch.compile` wrapper made so far hold references that we could not update.
"""

import ast
import dis
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType

from .._patch import Unsupported
from .wrappers import functions_under

# Every compiled call runs these, so they bypass the module. Dynamo never traces into them.
_HOT_READERS = ("is_compiling", "is_exporting", "is_fx_symbolic_tracing")
# Up to the next line at the margin. Long strings are matched whole, since they may hold such lines.
_STRING_OR_DEFINITION = re.compile(
    r'""".*?"""|^(def|class) (?:""".*?"""|[^\n"\\]+|\\.|"|\n(?=[ )\]#\n]))*+',
    re.MULTILINE | re.DOTALL,
)


class SwapCode:
    def __init__(self, function: FunctionType, code: CodeType, needs: dict[str, object]) -> None:
        self.function, self._code, self._before = function, code, function.__code__
        self._needs = needs

    def apply(self) -> None:
        # Never taken back: a call that is under way at undo() goes on with the new code.
        self.function.__globals__.update(self._needs)
        self.function.__code__ = self._code

    def undo(self) -> None:
        if self.function.__code__ is self._code:
            self.function.__code__ = self._before


def uses_global(function: FunctionType, name: str, opname: str = "LOAD_GLOBAL") -> bool:
    """Whether the function's own bytecode reads that global, or with `STORE_GLOBAL` assigns it."""
    steps = dis.get_instructions(function.__code__)
    return any((step.opname, step.argval) == (opname, name) for step in steps)


def rebind_globals(function: FunctionType, **stand_ins: object) -> SwapCode:
    """Plan to give one function other objects for some of its globals."""
    code = function.__code__
    names, instructions, needs = list(code.co_names), bytearray(code.co_code), {}
    for name, stand_in in stand_ins.items():
        steps = dis.get_instructions(code)
        loads = [step for step in steps if (step.opname, step.argval) == ("LOAD_GLOBAL", name)]
        if not loads or len(names) >= 128:  # a larger index would not fit in the instruction
            raise Unsupported(f"{code.co_qualname} does not use {name} as a plain global")
        for load in loads:  # the lowest bit of the argument is a flag
            instructions[load.offset + 1] = len(names) << 1 | instructions[load.offset + 1] & 1
        names.append(f"_threadsafe_{code.co_name}_{name}")
        needs[names[-1]] = stand_in
    code = code.replace(co_names=tuple(names), co_code=bytes(instructions))
    return SwapCode(function, code, needs)


def route_through_module(
    module: ModuleType, names: frozenset[str], values: object
) -> list[SwapCode]:
    """Plan a swap for each function of `module` that uses one of the globals in `names`.

    `flag = True` becomes `torch.some.module.flag = True`, which a property can intercept. The new
    code is compiled from the installed source, and is used only where that same source, unchanged,
    compiles to the code that is running. `values` is the object that those properties read.
    """
    name = module.__name__.partition(".")[0]
    package = vars(module).get(name, sys.modules[name])
    # Not by identity: transformers imports itself anew, and replaces its entry in `sys.modules`.
    if not (isinstance(package, ModuleType) and package.__name__ == name):
        raise Unsupported(f"in {module.__name__}, the name {name} means something else")
    needs = {name: package, _values_name(names): values}
    swaps = []
    nested: dict[CodeType, CodeType] = {}
    for old, new in _rewrite(module, names):
        function = _live_function(module, old)
        swaps.append(SwapCode(function, new, needs))
        _, *pairs = zip(_with_nested(function.__code__), _with_nested(new), strict=True)
        nested |= {live: rewritten for live, rewritten in pairs if live != rewritten}
    # Closures that were made earlier would go on using the real global.
    for closure in gc.get_referrers(*nested) if nested else ():
        if type(closure) is FunctionType and closure.__code__ in nested:
            swaps.append(SwapCode(closure, nested[closure.__code__], needs))
    return swaps


def hot_global(module: ModuleType, names: frozenset[str]) -> str | None:
    """The name by which the module's swapped hot readers reach `values`, if it defines any."""
    homes = (getattr(vars(module).get(name), "__module__", None) for name in _HOT_READERS)
    return _values_name(names) if module.__name__ in homes else None


def _values_name(names: frozenset[str]) -> str:
    return f"_threadsafe_{min(names)}"


class _QualifyGlobals(ast.NodeTransformer):
    def __init__(self, module_name: str, names: frozenset[str]) -> None:
        self._module_name, self._names, self._owner = module_name, names, ""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        outer = self._owner
        self._owner = _values_name(self._names) if node.name in _HOT_READERS else self._module_name
        node.body = list(map(self.visit, node.body))
        self._owner = outer
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._names or not self._owner:
            return node
        qualified = ast.Attribute(ast.parse(self._owner, mode="eval").body, node.id, node.ctx)
        for part in ast.walk(qualified):
            ast.copy_location(part, node)
        return qualified


@functools.cache
def _rewrite(module: ModuleType, names: frozenset[str]) -> list[tuple[CodeType, CodeType]]:
    """Return the code of each affected function, as written and as rewritten."""
    source, path = _source_of(module)
    tree = _parse_relevant(source, names)
    written = list(_functions(compile(tree, path, "exec", dont_inherit=True)))
    tree = _QualifyGlobals(module.__name__, names).visit(tree)
    rewritten = _functions(compile(tree, path, "exec", dont_inherit=True))
    pairs = [(old, new) for old, new in zip(written, rewritten, strict=True) if old != new]
    for old, _ in pairs:
        for code in _with_nested(old):
            if shadowed := {"torch", *names} & {*code.co_varnames, *code.co_cellvars}:
                raise Unsupported(f"{old.co_qualname} has a local named {shadowed.pop()}")
    if not pairs:
        raise Unsupported(f"no function of {module.__name__} uses {', '.join(sorted(names))}")
    return pairs


def route_assignments(module: ModuleType, path: str, assign: Callable[..., None]) -> SwapCode:
    """Plan to make one function call `assign` for `owner.name = value`, and for `setattr`."""
    old, new = _rewrite_function(module, path, None)
    return SwapCode(_live_function(module, old), new, {"_threadsafe_assign": assign})


class _RouteAssignments(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Name:
        node.id = "_threadsafe_assign" if node.id == "setattr" else node.id
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node.targets:
            case [ast.Attribute(owner, name)]:
                assign = ast.Name("_threadsafe_assign", ast.Load())
                call = ast.Call(assign, [owner, ast.Constant(name), node.value], [])
                return ast.copy_location(ast.Expr(call), node)
        return self.generic_visit(node)


def begin_with(module: ModuleType, path: str, statement: str, **needs: object) -> SwapCode:
    """Plan to put a statement first in one function, which costs less than any wrapper."""
    old, new = _rewrite_function(module, path, statement)
    return SwapCode(_live_function(module, old), new, needs)


@functools.cache
def _rewrite_function(
    module: ModuleType, path: str, first: str | None
) -> tuple[CodeType, CodeType]:
    """Return one function's code as written, and with `first` added or else assignments routed."""
    source, file = _source_of(module)
    *classes, name = path.split(".")
    scope: ast.Module | ast.ClassDef
    scope = tree = _parse_relevant(source, frozenset([f"def {name}("]))
    for part in classes:
        scope = next(it for it in scope.body if isinstance(it, ast.ClassDef) and it.name == part)
    function = next(it for it in scope.body if isinstance(it, ast.FunctionDef) and it.name == name)
    if classes:
        scope.body = [function]

    def compiled() -> CodeType:
        codes = _functions(compile(tree, file, "exec", dont_inherit=True))
        return next(code for code in codes if code.co_qualname == path)

    written = compiled()
    if first:
        function.body[:0] = ast.increment_lineno(ast.parse(first), function.lineno - 1).body
    else:
        ast.fix_missing_locations(_RouteAssignments().visit(function))
    return written, compiled()


def _source_of(module: ModuleType) -> tuple[str, str]:
    try:
        return inspect.getsource(module), inspect.getfile(module)
    except (OSError, TypeError):
        raise Unsupported(f"{module.__name__} is installed without its .py file") from None


def _parse_relevant(source: str, names: frozenset[str]) -> ast.Module:
    """Parse, blanking definitions that mention none of `names`: they only cost time."""

    def blank_if_irrelevant(match: re.Match[str]) -> str:
        text = match[0]
        is_relevant = not match[1] or any(name in text for name in names)
        return text if is_relevant else "def _(): ..." + "\n" * text.count("\n")

    return ast.parse(_STRING_OR_DEFINITION.sub(blank_if_irrelevant, source))


def _functions(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of top-level functions and of methods."""
    for child in code.co_consts:
        if isinstance(child, CodeType):
            is_function = child.co_flags & inspect.CO_OPTIMIZED
            yield from [child] if is_function else _functions(child)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for child in code.co_consts:
        if isinstance(child, CodeType):
            yield from _with_nested(child)


def _live_function(module: ModuleType, code: CodeType) -> FunctionType:
    for function in functions_under(module, code.co_qualname):
        if function.__code__ == code:
            return function
    raise Unsupported(
        f"{module.__name__}.{code.co_qualname} was replaced, or differs from its source"
    )
