import json

import jtrain
from jtrain.commands import doctor
from jtrain.main import main


def test_doctor_says_what_passes_and_why_the_rest_does_not(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "find_gpus", lambda: [])
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["jtrain"] == jtrain.__version__ and set(report["devices"]) == {"cpu"}
    attention = report["kernels"]["attention"]
    assert attention["xla"] == report["kernels"]["nf4"]["xla"] == "passed" and "capability 9.0" in attention["mosaic"]

    monkeypatch.setattr(doctor, "find_gpus", lambda: ["a GPU"])
    monkeypatch.setattr(doctor, "read_gpu", lambda gpu: {"name": "Tesla T4"})
    assert main(["doctor"]) == 1
    assert "does not see the Tesla T4" in capsys.readouterr().err
