"""Private torch APIs stay in one module."""

import ast
import re
from pathlib import Path

import pytest
from torch import nn

import dubito

SOURCES = {path: ast.parse(path.read_text("utf8")) for path in Path(dubito.__file__).parent.rglob("*.py")}
MODULE_STATE = {*vars(nn.Module()), "_orig_mod", "_compiled_call_impl"}
OF_OTHER_LIBRARIES = {"_asdict", "_replace", "_exit", "_tqdm_active", "_post_nms_top_n"}


def is_private(name):
    return bool(re.match("_[A-Za-z]", name))


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_uses(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (node.attr not in own or ast.unparse(node).startswith("torch.")):
            yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.Import | ast.ImportFrom) and ast.unparse(node).split()[1].startswith("torch"):
            yield from filter(is_private, re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.Constant) and node.value in MODULE_STATE:
            yield from filter(is_private, [node.value])


def test_no_other_module_uses_one():
    others = {path: tree for path, tree in SOURCES.items() if path.name != "torch_internals.py"}
    own = {name for tree in others.values() for name in defined_in(tree)} | OF_OTHER_LIBRARIES
    assert [(str(path), name) for path, tree in others.items() for name in private_uses(tree, own)] == []


@pytest.mark.parametrize(
    "line", ["torch._C.f()", "op._schema", "from torch.nn.modules.dropout import _DropoutNd", "vars(net)['_buffers']"]
)
def test_each_kind_of_use_is_found(line):
    assert list(private_uses(ast.parse(line), set()))
