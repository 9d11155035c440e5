import re
import shutil

from support import ROOT


def test_the_python_page_runs(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)), names)
    assert (names["model"](names["x"]).argmax(-1) == (names["x"][:, 0] > 0)).mean() > 0.9
