"""Install the .pth file, which setup.cfg cannot express. All metadata is in setup.cfg."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPthFile(build_py):
    def run(self):
        super().run()
        # An editable wheel is assembled in install_lib, and ignores build_lib.
        editable_root = self.get_finalized_command("install").install_lib
        wheel_root = editable_root if self.editable_mode else self.build_lib
        self.copy_file("_ops_compatibility.pth", wheel_root)


setup(cmdclass={"build_py": BuildWithPthFile})
