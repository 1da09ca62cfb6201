"""Generates the stubs into src/lockusher/v1 for each build."""

import subprocess
import sys
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class StubGenerator(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        if (root / "PKG-INFO").exists():
            return  # A source distribution contains the stubs, and no protos.
        proto_directory = root.parent.parent / "proto"
        protos = sorted(proto_directory.glob("lockusher/v1/*.proto"))
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto_directory}", *protos]
        outputs = ["--python_out=src", "--mypy_out=quiet:src"]
        # The package shadows stubs that a user generated, so it must contain the service stubs too.
        outputs += ["--grpc_python_out=src", "--mypy_grpc_out=quiet:src"]
        subprocess.run([*command, *outputs], cwd=root, check=True)
        (root / "src/lockusher/v1/__init__.py").touch()
