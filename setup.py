"""What setup.cfg cannot say: compile the eBPF sources, rename controller/, and complete the sdist."""

import runpy
from pathlib import Path

from setuptools import Command, find_namespace_packages, setup
from setuptools.command.build import build
from setuptools.command.sdist import sdist

BPF_FOLDER = Path("ovs_stt/engine/bpf")


class BuildEngine(Command):
    description = "compile the eBPF engine"
    user_options = ()
    editable_mode = False

    def initialize_options(self):
        self.build_lib = None

    def finalize_options(self):
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def run(self):
        # Importing the module would import the engine, whose dependencies a build does not have.
        compiler = runpy.run_path(str(BPF_FOLDER / "build.py"))
        try:
            compiler["compile_objects"](Path("." if self.editable_mode else self.build_lib, BPF_FOLDER))
        except compiler["BuildError"] as error:
            raise SystemExit(f"error: {error}") from None


class Build(build):
    # Not part of build_py, whose failures an editable install ignores.
    sub_commands = (*build.sub_commands, ("build_engine", None))


class Sdist(sdist):
    def run(self):
        # The upgrade tests need the last release, and an sdist has no history to take it from.
        try:
            runpy.run_path(str(Path("tests/support/released.py").absolute()))["archive"]()
        except OSError as error:
            raise SystemExit(f"error: {error}") from None
        super().run()


setup(
    cmdclass={"build": Build, "build_engine": BuildEngine, "sdist": Sdist},
    packages=[
        *find_namespace_packages(include=["ovs_stt", "ovs_stt.*"]),
        "ovs_stt_controller",
        *(f"ovs_stt_controller.{name}" for name in find_namespace_packages("controller")),
    ],
)
