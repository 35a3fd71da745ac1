"""Unpacks the tarball that `./run package` wrote to the folder FLASHTAPE_PACKAGES."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def packages():
    if "FLASHTAPE_PACKAGES" not in os.environ:
        pytest.skip("FLASHTAPE_PACKAGES names no folder")
    return Path(os.environ["FLASHTAPE_PACKAGES"])


@pytest.fixture(scope="session")
def prefix(packages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked") / "a folder"
    folder.mkdir()
    (tarball,) = packages.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", tarball, "-C", folder, "--strip-components=1"], check=True)
    return folder


@pytest.fixture(scope="session")
def build(prefix, tmp_path_factory):
    """Builds targets of a project among the package's examples, and returns the build's folder."""

    def build_project(project, *targets, options=()):
        folder = tmp_path_factory.mktemp("build")
        source = prefix / "share/doc/flashtape" / project
        subprocess.run(
            ["cmake", "-S", source, "-B", folder, f"-Dflashtape_ROOT={prefix}", *options], check=True
        )
        subprocess.run(["cmake", "--build", folder, "--target", *targets], check=True)
        return folder

    return build_project
