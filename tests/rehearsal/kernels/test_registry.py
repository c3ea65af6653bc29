"""The rules' names for ops and their arguments, against the installed torch."""

import ast
import inspect
from collections import defaultdict

import pytest
import torch

import lightning_memsize.rehearsal.kernels  # noqa: F401
from lightning_memsize._compat.torch_dispatch import aten_op
from lightning_memsize.rehearsal.kernels.registry import (
    COMPOSITES,
    DECOMPOSITIONS,
    OUTPUTS,
    POINTWISE,
    SCRATCH,
    scratch,
)

TABLES = (SCRATCH, OUTPUTS, COMPOSITES, DECOMPOSITIONS)


def qualified(name):
    return name if "::" in name else f"aten::{name}"


def schema_exists(name):
    op_name, _, overload = qualified(name).partition(".")
    return any(schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(op_name))


def registered(namespace):
    """Return the names of the ops in this namespace that have a rule."""
    names = set()
    for table in TABLES:
        names.update(name for _, name in table if name != POINTWISE)
    return sorted(name for name in names if qualified(name).startswith(f"{namespace}::"))


def is_lookup_in_call(node):
    return isinstance(node, ast.Subscript) and ast.unparse(node.value) == "call"


def arguments_read_by(function):
    """Return the names that a function looks up in its `call`, itself or through helpers in its module.

    This reads the source, so that it also covers branches that no test runs. It finds `call["name"]`, and
    `call[name]` in a comprehension over a tuple of names.
    """
    names = set()
    for node in ast.walk(ast.parse(inspect.getsource(function))):
        if is_lookup_in_call(node) and isinstance(node.slice, ast.Constant):
            names.add(node.slice.value)
        elif isinstance(node, ast.ListComp | ast.GeneratorExp):
            source = node.generators[0].iter
            if isinstance(source, ast.Tuple) and any(map(is_lookup_in_call, ast.walk(node.elt))):
                names.update(ast.literal_eval(source))
        elif isinstance(node, ast.Call) and "call" in map(ast.unparse, node.args):
            helper = function.__globals__.get(ast.unparse(node.func))
            if inspect.isfunction(helper) and helper.__module__ == function.__module__:
                names |= arguments_read_by(helper)
    return names


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases lack some ops, whose rules are then skipped")
def test_every_rule_names_an_op_that_torch_has():
    assert not schema_exists("sum.misspelt")
    assert [name for name in registered("aten") if not schema_exists(name)] == []


def test_no_rule_asks_for_an_argument_that_its_ops_lack():
    """Arguments are renamed between releases."""
    schema_arguments = defaultdict(set)
    for table in TABLES:
        for (_, name), rule in table.items():
            if "::" in name or name == POINTWISE:
                continue
            if op := aten_op(name):
                schema_arguments[rule].update(argument.name for argument in op._schema.arguments)

    assert {"grad_output", "groups"} <= arguments_read_by(SCRATCH["cuda", "convolution_backward"])
    missing = {}
    for rule, arguments in schema_arguments.items():
        if unknown_arguments := arguments_read_by(rule) - arguments:
            missing[rule.__name__] = unknown_arguments
    assert missing == {}


def test_every_torchvision_rule_names_one_of_its_ops():
    pytest.importorskip("torchvision")
    assert [name for name in registered("torchvision") if not schema_exists(name)] == []


def test_a_second_rule_for_an_op_is_refused():
    with pytest.raises(ValueError, match="mm has two rules"):
        scratch("cuda", "mm")(lambda call: ())
