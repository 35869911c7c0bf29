import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from stdiobox.store.store import open_sqlite
from support.box import BIN
from support.stores import KEY, lay_out_format, token_of

BOX_UID = 10001


def test_root_backs_up_to_a_place_of_its_own_and_leaves_the_box_only_files_that_it_owns(tmp_path):
    tmp_path.chmod(0o700)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        data = Path(directory)
        for path in (lay_out_format(1, data), data):
            shutil.chown(path, BOX_UID, BOX_UID)
        env = {"BOX_PROVIDER": "echo", "BOX_STORE_KEY": KEY.reveal(), "BOX_DATA_DIR": directory}
        subprocess.run([BIN / "credsctl", "store", "backup", tmp_path / "copy"], env=env, check=True)
        assert sorted(os.listdir(data)) == ["backup", "box.sqlite3"]
        assert {path.stat().st_uid for path in data.rglob("*")} == {BOX_UID}
    with open_sqlite(tmp_path / "copy", KEY) as restored:
        assert token_of(restored, "echo/team") == "fixture-token"
