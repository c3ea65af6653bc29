import inspect
import re
from collections import defaultdict

import pytest
import torch

import lightning_memsize.rehearsal.kernels  # noqa: F401
from lightning_memsize._compat.torch_dispatch import aten_op
from lightning_memsize.rehearsal.kernels.registry import COMPOSITES, OUTPUTS, POINTWISE, SCRATCH, SPELLED, scratch


def schema_exists(name):
    name, _, overload = (name if "::" in name else f"aten::{name}").partition(".")
    return any(schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(name))


def registered(namespace):
    names = {name for table in (SCRATCH, OUTPUTS, COMPOSITES, SPELLED) for _, name in table} - {POINTWISE}
    return sorted(name for name in names if (name.rpartition("::")[0] or "aten") == namespace)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases lack some ops, whose rules are then skipped")
def test_every_rule_names_an_op_that_torch_has():
    assert not schema_exists("sum.misspelt")
    assert [name for name in registered("aten") if not schema_exists(name)] == []


def test_no_rule_asks_for_an_argument_that_its_ops_lack():
    """Arguments are renamed between releases."""
    known = defaultdict(set)
    for table in (SCRATCH, OUTPUTS, COMPOSITES, SPELLED):
        for (_, name), rule in table.items():
            if "::" not in name and name != POINTWISE and (op := aten_op(name)):
                known[rule].update(argument.name for argument in op._schema.arguments)

    def asked(rule):
        source = inspect.getsource(rule)
        listed = re.findall(r"call\[name\][^\n]* for name in (\([^)]*\))", source)
        return {*re.findall(r'call\["(\w+)"\]', source), *re.findall(r'"(\w+)"', "".join(listed))}

    assert "grad_output" in asked(SCRATCH["cuda", "convolution_backward"])
    assert {rule.__name__: asked(rule) - names for rule, names in known.items() if asked(rule) - names} == {}


def test_every_torchvision_rule_names_one_of_its_ops():
    pytest.importorskip("torchvision")
    assert [name for name in registered("torchvision") if not schema_exists(name)] == []


def test_a_second_rule_for_an_op_is_refused():
    with pytest.raises(ValueError, match="mm has two rules"):
        scratch("cuda", "mm")(lambda call: ())
