"""Check hp's use of torch_npu against its source, without importing it: npu_contract.py FOLDER.

Each `torch_npu.a.b` in hp must be defined, and each call's keywords must be parameters.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
# What hp reaches through torch.get_device_module.
THROUGH_TORCH = """
torch_npu.npu.set_device(d); torch_npu.npu.manual_seed(s); torch_npu.npu.empty_cache()
torch_npu.npu.memory_stats(d); torch_npu.npu.get_device_name(d); torch_npu.npu.memory.max_memory_allocated()
torch_npu.npu.memory._record_memory_history_impl(enabled=e, stacks=s); torch_npu.npu.memory._dump_snapshot(f)
torch_npu.profiler.profile.start; torch_npu.profiler.profile.step; torch_npu.profiler.profile.stop
"""
TEXTS = {
    "npu/memory.py": ['"allocated_bytes.', '"reserved_bytes.', '"num_alloc_retries"'],
    "profiler/analysis/prof_view/_trace_step_time_parser.py": [
        "step_trace_time.csv",
        "'Computing'",
        "'Communication(Not Overlapped)'",
        "'Free'",
    ],
}
# Operators are C++; their shape functions have the same parameters.
OPERATORS = "op_plugin/meta/_meta_registrations.py"


@cache
def parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_text(encoding="utf-8"))


def module_file(path: Path) -> Path | None:
    return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)


def find(file: Path, names: list[str], package: Path, body: list[ast.stmt] | None = None) -> ast.AST | None:
    name, rest = names[0], names[1:]
    inner = module_file(file.parent / name) if body is None and rest and file.stem == "__init__" else None
    if inner and (found := find(inner, rest, package)):
        return found
    for node in parsed(file).body if body is None else body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return find(file, rest, package, node.body) if rest else node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name and not rest:
            return node
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            base = file.parents[node.level - 1] if node.level else package.parent
            source = module_file(base.joinpath(*(node.module or "").split(".")))
            wanted = (
                name if alias.name == "*" else alias.name if (alias.asname or alias.name) == name else None
            )
            if source and source != file and wanted and (found := find(source, [wanted, *rest], package)):
                return found
    return None


def definition(path: list[str], package: Path) -> ast.AST | None:
    if len(path) == 1:
        functions = (node for node in parsed(package / OPERATORS).body if isinstance(node, ast.FunctionDef))
        return next(
            (f for f in functions if f"impl(m, '{path[0]}')" in map(ast.unparse, f.decorator_list)), None
        )
    return find(package / "__init__.py", path, package)


def faults(tree: ast.AST, package: Path) -> Iterator[tuple[str, str | None]]:
    """Each use, and what is wrong with it."""
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        text = ast.unparse(node) if isinstance(node, ast.Attribute) and node not in inner else ""
        if not text.startswith("torch_npu.") or "(" in text:
            continue
        found = definition(text.split(".")[1:], package)
        if isinstance(found, ast.ClassDef):
            found = next(
                (f for f in found.body if isinstance(f, ast.FunctionDef) and f.name == "__init__"), found
            )
        if found is None:
            yield text, "is not defined"
        elif node in calls and isinstance(found, ast.FunctionDef):
            known = {argument.arg for argument in (*found.args.args, *found.args.kwonlyargs)}
            unknown = {keyword.arg for keyword in calls[node].keywords} - known
            too_many = len(calls[node].args) > len(found.args.args) and not found.args.vararg
            yield text, f"takes no {unknown}" if unknown else "takes fewer arguments" if too_many else None
        else:
            yield text, None


def main(folder: str) -> int:
    package = Path(folder, "torch_npu")
    trees = [*map(parsed, ROOT.glob("packages/*/src/**/*.py")), ast.parse(THROUGH_TORCH)]
    uses = [use for tree in trees for use in faults(tree, package)]
    for file, texts in TEXTS.items():
        uses += [
            (text, None if text in (package / file).read_text(encoding="utf-8") else f"is not in {file}")
            for text in texts
        ]
    wrong = [f"{text} {fault}" for text, fault in uses if fault]
    print(*wrong, f"{len(uses)} uses checked, {len(wrong)} wrong", sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
