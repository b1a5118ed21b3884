import sys
from importlib.metadata import EntryPoint

import pytest

from rankstack.recipes import registry

FILES = {
    "mine/__init__.py": "",
    "mine/main.py": (
        "import importlib, json, numpy\n"
        "from rankstack.stages.lexical import Lexical\n"
        "from rankstack.tasks.eedi import Eedi\n"
        "from . import near\n"
        "class Own(Eedi): pass\n"
        "class Mine(Lexical):\n"
        "    def later(self):\n"
        "        from mine.loose.lazy import thing\n"
        "        importlib.import_module('mine.named')\n"
    ),
    "mine/near.py": "import mine_beside\n",
    "mine/loose/lazy.py": "from ..far import thing\nraise RuntimeError\n",
    "mine/far.py": "from mine import main\n",
    "mine/named.py": "",
    "mine_beside.py": "",
    "mine/unused.py": "",
}


@pytest.fixture
def versions(tmp_path, monkeypatch):
    """Gives the versions of a plugin's stage and task, as a new process would find them."""
    for name, source in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    points = {name.lower(): EntryPoint(name, f"mine.main:{name}", "") for name in ("Mine", "Own")}
    monkeypatch.setattr(registry, "names", lambda *_: points)
    monkeypatch.setattr(registry, "_installed", registry._installed.__wrapped__)
    yield lambda: (registry.stage_class("mine").version, registry.task_version("own"))
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "mine_beside")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", FILES)
def test_a_change_to_a_file_that_a_plugin_imports_changes_its_version(versions, tmp_path, name):
    before = versions()
    (tmp_path / name).write_text(FILES[name] + "changed = True\n")
    assert [old != new for old, new in zip(before, versions(), strict=True)] == [name != "mine/unused.py"] * 2
