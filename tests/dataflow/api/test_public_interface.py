"""docs/reference.md records the public interface, and no later version may take from it."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

import dataflow as df
from docs import promises, reference


def test_the_interface_is_as_recorded():
    recorded, now = reference.PAGE.read_text("utf-8"), reference.page()
    if lost := promises.broken(recorded, now, reference.CHANGELOG.read_text("utf-8")):
        pytest.fail(
            "Removing or changing what is public breaks users' programs. Restore these:\n"
            + "\n".join(lost),
            pytrace=False,
        )
    if recorded != now:
        added = "\n".join(promises.broken(now, recorded)) or "(only descriptions have changed)"
        pytest.fail(
            "An addition is kept for ever. If you mean that, record it with "
            f"`python docs/reference.py`:\n{added}",
            pytrace=False,
        )


PAGE = """## df
- `pad(x, mode='a', *, name=None)`, or with `dim`: Pads: `x`.
- `Layer()`: The base.
  - With `built`
- `Dense(units)`, a `df.Layer`: A layer.
  - `call(inputs)`: Applies it.
  - Also `kernel`, `LIMIT = 3`
## df.nn
- As in `df`, `pad`
- Other names, `grow = df.pad`
"""


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("mode='a'", "mode='b'", "df.nn.grow has the default `mode='a'`"),
        ("mode='a'", "axis=0, mode='a'", "df.pad takes `mode` in place 2"),
        ("name=None", "name=None, axis", "df.pad needs only (x)"),
        (", or with `dim`", "", "df.pad has `dim`"),
        (", a `df.Layer`", "", "df.Dense has `df.Layer`"),
        ("(inputs)", "(x)", "df.Dense.call takes `inputs`"),
        ("`kernel`, ", "", "df.Dense.kernel exists"),
        ("LIMIT = 3", "LIMIT = 4", "df.Dense.LIMIT is 3"),
        ("- As in `df`, `pad`", "", "df.nn.pad exists"),
        ("mode='a', *, name=None", "mode='a', name=None, *, axis=0", None),
        ("(inputs)", "(inputs=None)", None),
        ("(inputs)", "(inputs=None, *, mask)", "df.Dense.call needs only (inputs)"),
        ("`built`", "`done`", "df.Dense.built exists"),
        ("Pads: `x`.", "Grows it.", None),
    ],
)
def test_the_record_tells_a_break_from_an_addition(old, new, lost):
    found = promises.broken(PAGE, PAGE.replace(old, new))
    assert lost in found if lost else found == []


@pytest.mark.parametrize(
    ("changelog", "accepted"),
    [
        ("## 2\n### Changed names\n- `df.Dense.call(x)`, `dataflow run --fast`: Pass `x`.", True),
        ("## 2\n### Changed names\n- `df.Dense`: Pass `x`.\n- `dataflow run`: Drop it.", True),
        ("## 2\n### Changed names\n- `df.Dense.call`: Pass `x`.", False),
        ("## 2\n### Changed names\n- `df.pad`: Use `df.Dense` and `dataflow run`.", False),
        ("## 2\n### Changed names\n- `df`, `df.Den`, `dataflow run`: Pass `x`.", False),
        ("## 2\n### Fixed\n- `df.Dense`, `dataflow run`: They are quicker.", False),
        ("## 3\n## 2\n### Changed names\n- `df.Dense`, `dataflow run`: Pass `x`.", False),
    ],
)
def test_a_break_is_accepted_only_where_the_changelog_names_it(changelog, accepted):
    before = PAGE + "## Commands\n- `run`: Runs.\n  - Flags `--fast`, `--slow`\n"
    after = before.replace("(inputs)", "(x)").replace("`--fast`, ", "")
    assert (promises.broken(before, after, f"# Changelog\n{changelog}") == []) == accepted


def test_each_namespace_shows_its_all_and_explains_a_missing_name():
    for path, module in reference.namespaces():
        assert dir(module) == sorted({*module.__all__, *["torch"] * (module is df)}), path
        assert reference.summary(module), path
        with pytest.raises(AttributeError, match=rf"{path} has no 'qqq'.*TensorFlow"):
            module.qqq  # noqa: B018


def test_editors_are_shown_the_public_names_and_no_others():
    stubs = {x: Path(x.__file__).with_suffix(".pyi") for _, x in reference.namespaces()}
    assert stubs[df].exists()
    for module, stub in stubs.items():
        if stub.exists():
            body = ast.parse(stub.read_text("utf-8")).body
            shown = [x.asname for s in body if isinstance(s, ast.ImportFrom) for x in s.names]
            for assignment in (s for s in body if isinstance(s, ast.Assign)):
                shown.append(name := assignment.targets[0].id)
                assert getattr(module, name) is resolve_name(ast.unparse(assignment.value))
            assert sorted(shown) == dir(module), stub


def test_everything_public_has_a_docstring():
    bare = []
    for value in [*reference.homes(), *map(resolve_name, reference.RETURNED)]:
        bare += [] if reference.summary(value) else [value.__qualname__]
        for name, member in reference.members(value).items() if inspect.isclass(value) else ():
            if reference.is_method_or_property(member) and not name.startswith("_"):
                inherited = [getattr(base, name) for base in value.__mro__ if hasattr(base, name)]
                if not any(each.__doc__ for each in inherited):
                    bare.append(f"{value.__qualname__}.{name}")
    assert bare == []


def test_modules_load_only_as_their_names_are_used():
    program = """if True:
        import sys
        import dataflow as df
        print("numpy" in sys.modules)
        df.train.AdamOptimizer().minimize(df.layers.Dense(1)(df.ones([1, 1])))
        print(sorted({"ray", "pyopencl", "workers", "scipy", "dataflow.data"} & set(sys.modules)))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "[]"], done.stderr


def test_a_star_import_gives_the_public_names():
    names = {}
    exec("from dataflow import *", names)
    assert names.keys() - {"__builtins__"} == set(dir(df)) - {"torch"}


def test_without_pytorch_the_decorator_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"dataflow-cl\[torch\]"):
        df.torch.function  # noqa: B018
