import subprocess

import pytest


@pytest.fixture
def small_disk(tmp_path):
    """Return a function that mounts a real ext4 filesystem of some MiB, from an image in the test's folder."""
    image, folder = tmp_path / "image", tmp_path / "small"

    def mount(mebibytes, options="loop"):
        folder.mkdir()
        try:
            subprocess.run(["mkfs.ext4", "-q", "-b4096", "-m0", "-O^has_journal", image, f"{mebibytes}M"], check=True)
            subprocess.run(["mount", "-o", options, image, folder], check=True)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs mkfs.ext4 and the right to mount a loop device")
        return folder

    yield mount
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", folder], check=True)
    image.unlink(missing_ok=True)
