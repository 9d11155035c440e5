"""Format versions, and the names under which a run stores things."""

import pytest
from export_support import edit_json
from run_support import save

import jtrain
from jtrain.run import checkpoint_files, directory
from jtrain.run.checkpoints import Checkpoints
from jtrain.train import rollback


@pytest.fixture(params=["run", "checkpoint"])
def open_as(request, tmp_path, monkeypatch):
    """Opens what is stored with some format version, in a jtrain whose own is 2."""
    run = directory.RunDirectory(tmp_path)
    if request.param == "run":
        run.write_config({"a": 1})
        module, file, read = directory, run.config, run.read_config
    else:
        save(saved := Checkpoints(tmp_path), 1)
        module, file, read = checkpoint_files, tmp_path / "1/manifest.json", saved.newest
    monkeypatch.setattr(module, "FORMAT_VERSION", 2)

    def open_as(version):
        edit_json(file, format_version=version)
        return read()

    return open_as


def test_an_older_version_opens_and_a_newer_one_is_refused(open_as):
    assert open_as(1) and open_as(1) == open_as(2)
    with pytest.raises(jtrain.UserError, match="format version 3, from a newer jtrain"):
        open_as(3)


def test_what_is_no_version_is_damage(open_as):
    for version in (0, -1, "1", "3", 1.5, 3.5, True, None, [1]):
        with pytest.raises(jtrain.UserError, match="is damaged"):
            open_as(version)


def test_spikes_and_guards_keep_their_stored_names():
    stored = {"first": 3, "losses": [[4, 9.0]], "usual_loss": 1.0, "limit": 2.0, "val_loss": None}
    assert rollback._Spike.from_stored(stored).to_stored() == stored
    assert (rollback.SpikeGuard.stored_as, rollback.EndWhenNotFinite.stored_as) == ("SpikeGuard", "EndWhenNotFinite")
